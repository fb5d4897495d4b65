//! Made-up Macs, written out in the forms that their tools print.

use pyrosome_probe::{Diagnosis, Examination, Finding, Severity, diagnose};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs;

pub type Files = BTreeMap<&'static str, String>;

#[derive(Clone, Default)]
pub struct Port {
    pub item: Option<Value>,
    pub speed: String,
    /// As it follows `inet`.
    pub address: Option<String>,
    pub is_active: bool,
}

#[derive(Clone)]
pub struct Mac {
    pub name: String,
    pub model: &'static str,
    pub ports: Vec<Port>,
    pub is_bridged: bool,
    /// These replace the files that follow from the rest.
    pub files: Files,
}

/// Neither in the order of the ports nor in one run.
pub fn interface(port: usize) -> String {
    format!("en{}", [7, 21, 3, 12, 2, 5][port - 1])
}

/// Mac Studios named a, b and so on, with nothing wrong and no cables.
pub fn studios<const N: usize>() -> [Mac; N] {
    std::array::from_fn(|index| Mac {
        name: char::from(b'a' + index as u8).into(),
        model: "Mac Studio",
        ports: vec![Port { speed: "Up to 120 Gb/s".into(), ..Port::default() }; 6],
        is_bridged: false,
        files: Files::new(),
    })
}

/// Each end is a Mac's index and a port's number. The cable gets a subnet.
pub fn cable(macs: &mut [Mac], ends: [(usize, usize); 2]) {
    for (host, ((mac, port), (far, far_port))) in [(1, (ends[0], ends[1])), (2, (ends[1], ends[0]))] {
        let services = json!([{"_name": "service_ip", "protocol_id_key": 1}, {"protocol_id_key": 64087}]);
        let item = json!({"_name": macs[far].model, "domain_uuid_key": macs[far].domain(far_port), "services_title": services});
        let address = Some(format!("10.{}.{}.{host} netmask 0xfffffffc", ends[0].0, ends[0].1));
        macs[mac].ports[port - 1] = Port { item: Some(item), speed: "80 Gb/s".into(), address, is_active: true };
    }
}

/// Every pair is cabled, and port 1 is left alone.
pub fn mesh<const N: usize>() -> [Mac; N] {
    let mut macs = studios();
    for (a, b) in (0..N).flat_map(|a| (a + 1..N).map(move |b| (a, b))) {
        cable(&mut macs, [(a, b + 1), (b, a + 2)]);
    }
    macs
}

impl Mac {
    fn domain(&self, port: usize) -> String {
        format!("{:08X}-0000-4000-8000-{port:012}", self.name.as_bytes()[0])
    }

    /// As it comes from the shop.
    pub fn bridge(&mut self) {
        self.is_bridged = true;
        self.ports.iter_mut().for_each(|port| port.address = None);
    }

    pub fn set(&mut self, file: &'static str, text: &str) {
        self.files.insert(file, text.to_owned());
    }

    fn each(&self, text: impl Fn(usize, String, &Port) -> String) -> String {
        (1..).zip(&self.ports).map(|(number, port)| text(number, interface(number), port)).collect()
    }

    fn ifconfig(&self) -> String {
        let head = |name: &str| format!("{name}: flags=8863<UP,BROADCAST,SMART,RUNNING> mtu 1500\n");
        let ports = self.each(|_, name, port| {
            let inet: String = port.address.iter().map(|address| format!("\tinet {address}\n")).collect();
            let is_mac = port.item.as_ref().is_some_and(|item| item.to_string().contains("domain"));
            format!("{}{inet}\tstatus: {}\n", head(&name), if is_mac { "active" } else { "inactive" })
        });
        let members = self.each(|_, name, _| format!("\tmember: {name} flags=3<LEARNING,DISCOVER>\n"));
        let bridge = if self.is_bridged { head("bridge0") + &members } else { String::new() };
        let lan = format!("\tinet 192.168.7.{} netmask 0xffffff00\n\tstatus: active\n", self.name.as_bytes()[0]);
        let guests = head("bridge100") + "\tmember: vmenet0 flags=3<LEARNING>\n";
        [head("en0"), lan, ports, guests, bridge].concat()
    }

    pub fn render(&self) -> Files {
        let bus = |(number, port): (usize, &Port)| {
            let tag = json!({"current_speed_key": port.speed, "receptacle_id_key": number.to_string()});
            let (domain, items) = (self.domain(number), Vec::from_iter(&port.item));
            json!({"device_name_key": self.model, "domain_uuid_key": domain, "receptacle_1_tag": tag, "_items": items})
        };
        let buses: Vec<_> = (1..7).zip(&self.ports).rev().map(bus).collect();
        let devinfo = self.each(|_, name, port| {
            let state = if port.is_active { "PORT_ACTIVE (4)" } else { "PORT_DOWN (1)" };
            format!("hca_id:\trdma_{name}\n\tphys_port_cnt:\t1\n\t\tport:\t1\n\t\t\tstate:\t{state}\n\n")
        });
        let ports = self.each(|number, name, _| format!("Hardware Port: Thunderbolt {number}\nDevice: {name}\n\n"));
        let mut files = Files::from([
            ("sw_vers.txt", "ProductName:\tmacOS\nProductVersion:\t26.3\nBuildVersion:\t25D10\n".into()),
            ("rdma_ctl.txt", "enabled\n".into()),
            ("ifconfig.txt", self.ifconfig()),
            ("hardware-ports.txt", format!("\nHardware Port: Thunderbolt Bridge\nDevice: bridge0\n\n{ports}")),
            ("thunderbolt.json", json!({"SPThunderboltDataType": buses}).to_string()),
            ("ibv_devinfo.txt", devinfo),
        ]);
        files.extend(self.files.clone());
        files
    }
}

pub fn judge_files<'n>(hosts: impl IntoIterator<Item = (&'n str, Files)>) -> Diagnosis {
    let root = tempfile::tempdir().unwrap();
    let write = |(name, files): (&str, Files)| {
        let folder = root.path().join(name);
        fs::create_dir(&folder).unwrap();
        files.iter().for_each(|(file, text)| fs::write(folder.join(file), text).unwrap());
        folder
    };
    diagnose(&Examination::load(&hosts.into_iter().map(write).collect::<Vec<_>>()).unwrap())
}

pub fn judge(macs: &[Mac]) -> Diagnosis {
    judge_files(macs.iter().map(|mac| (mac.name.as_str(), mac.render())))
}

/// The errors and warnings, each as "severity code host".
pub fn faults(diagnosis: &Diagnosis) -> Vec<String> {
    let faults = diagnosis.findings.iter().filter(|finding| finding.severity != Severity::Info);
    assert!(faults.clone().all(|finding| !finding.evidence.is_empty() && !finding.fix.is_empty()), "{diagnosis:#?}");
    for Finding { fix, commands, .. } in faults.clone() {
        assert!(commands.iter().all(|command| fix.contains(command)), "{fix}: {commands:?}");
        let runs_as_root = fix.contains("sudo ") && !fix.contains("ADDRESS/PREFIX") && !fix.contains("INTERFACE");
        assert!(!runs_as_root || commands.iter().any(|command| command.starts_with("sudo ")), "{fix}");
    }
    faults.map(|finding| format!("{} {} {}", finding.severity, finding.code.name(), finding.host)).collect()
}

pub fn with_code<'d>(diagnosis: &'d Diagnosis, code: &str) -> Vec<&'d Finding> {
    diagnosis.findings.iter().filter(|finding| finding.code.name() == code).collect()
}
