use crate::fixtures::*;
use serde_json::json;

const NONE: [&str; 0] = [];

#[test]
fn a_full_mesh_of_two_to_five_has_no_fault() {
    for macs in [&mesh::<2>()[..], &mesh::<3>(), &mesh::<4>(), &mesh::<5>()] {
        let (diagnosis, count) = (judge(macs), macs.len());
        assert_eq!(faults(&diagnosis), NONE);
        assert_eq!(
            (diagnosis.cables.len(), with_code(&diagnosis, "rdma-ready").len()),
            (count * (count - 1) / 2, count)
        );
    }
}

#[test]
fn the_matrix_shows_each_port_and_missing_cables_get_ports_that_are_free_and_usable() {
    let mut macs = studios::<3>();
    cable(&mut macs, [(0, 2), (1, 5)]);
    macs[1].ports[1].item = Some(json!({"_name": "Disk"}));
    let diagnosis = judge(&macs);
    let matrix =
        [["", "to a", "to b", "to c"], ["a", "-", "port 2 (en21)", "none"], ["b", "port 5 (en2)", "-", "none"]];
    assert_eq!(diagnosis.cable_matrix()[..3], matrix);
    assert_eq!(faults(&diagnosis), ["warning cable-missing a", "warning cable-missing b"]);
    assert_eq!(diagnosis.findings[0].fix, "connect a free port of a to c: port 3 (en3) on a and port 2 (en21) on c");
    assert_eq!(diagnosis.findings[1].fix, "connect a free port of b to c: port 3 (en3) on b and port 3 (en3) on c");
    macs[2].ports.iter_mut().skip(1).for_each(|port| port.item = Some(json!({"_name": "Display"})));
    assert!(judge(&macs).findings[0].fix.ends_with("c has none free (unplug Display from port 2 (en21))"));
}

#[test]
fn rdma_off_at_one_end_explains_the_port_that_is_down_at_the_other() {
    let mut macs = mesh::<2>();
    macs[0].ports[1].is_active = false;
    macs[1].set("ibv_devinfo.txt", "No IB devices found");
    assert_eq!(faults(&judge(&macs)), ["error rdma-no-devices b", "error rdma-port-down a"]);
    macs[1].set("rdma_ctl.txt", "disabled");
    let diagnosis = judge(&macs);
    assert_eq!(faults(&diagnosis), ["error rdma-disabled b", "error rdma-port-down a"]);
    assert_eq!(
        diagnosis.findings[1].message,
        "rdma_en21 on port 2 (en21) is cabled but down, because on b RDMA is off"
    );
    macs[0].ports[1].item.as_mut().unwrap()["services_title"] = json!([{"protocol_id_key": 1}]);
    assert!(judge(&macs[..1]).findings[0].message.ends_with("the other end offers no RDMA"));
    macs[1].set("sw_vers.txt", "ProductVersion: 26.1");
    assert_eq!(faults(&judge(&macs)), ["error macos-too-old b", "error rdma-port-down a", "warning os-differs b"]);
}

#[test]
fn a_mac_that_stands_alone_or_lacks_thunderbolt_5_is_not_told_to_enable_rdma() {
    let mut macs = studios::<2>();
    for mac in &mut macs {
        mac.bridge();
        mac.set("rdma_ctl.txt", "disabled");
    }
    assert_eq!(faults(&judge(&macs[..1])), NONE);
    cable(&mut macs, [(0, 1), (1, 1)]);
    for mac in &mut macs {
        mac.bridge();
        mac.ports.iter_mut().for_each(|port| (port.speed, port.is_active) = ("Up to 40 Gb/s x1".into(), false));
    }
    let diagnosis = judge(&macs);
    assert_eq!((faults(&diagnosis).len(), with_code(&diagnosis, "no-thunderbolt-5").len()), (0, 2));
    assert!(with_code(&diagnosis, "rdma-disabled").is_empty());
}

#[test]
fn cables_that_cannot_carry_rdma_are_named() {
    let with = |ends, change: fn(&mut Port)| {
        let mut macs = studios::<2>();
        cable(&mut macs, ends);
        ends.into_iter().for_each(|(mac, port)| change(&mut macs[mac].ports[port - 1]));
        faults(&judge(&macs))
    };
    assert_eq!(with([(0, 2), (1, 1)], |_| ()), ["error port-unusable b"]);
    assert_eq!(
        with([(0, 2), (1, 1)], |port| port.is_active = false),
        ["error port-unusable b", "error rdma-port-down a"]
    );
    assert_eq!(with([(0, 2), (1, 2)], |port| port.speed = "40 Gb/s".into()), ["warning cable-slow a"]);
    assert_eq!(with([(0, 2), (0, 3)], |_| ()), ["warning cable-loop a", "warning cable-missing a"]);
    let docked = |port: &mut Port| port.item = Some(json!({"_name": "Dock", "_items": [port.item]}));
    assert_eq!(with([(0, 2), (1, 2)], docked), ["warning cable-indirect a"]);
    let mut laptops = studios::<2>().map(|mac| Mac { model: "MacBook Pro", ..mac });
    cable(&mut laptops, [(0, 1), (1, 1)]);
    assert_eq!(faults(&judge(&laptops)), NONE);
}

#[test]
fn each_cable_needs_a_subnet_of_its_own() {
    let with = |address: Option<&str>| {
        let mut macs = mesh::<2>();
        macs[1].ports[1].address = address.map(str::to_owned);
        judge(&macs)
    };
    assert_eq!(faults(&with(None)), ["error port-no-address b"]);
    assert!(with(None).findings[0].fix.starts_with("sudo ifconfig en21 inet 10.0.2.2 netmask 255.255.255.252"));
    assert_eq!(faults(&with(Some("169.254.3.4 netmask 0xffff0000"))), ["warning port-self-assigned b"]);
    for wrong in ["10.9.9.2 netmask 0xfffffffc", "10.0.2.1 netmask 0xfffffffc"] {
        assert_eq!(faults(&with(Some(wrong))), ["error subnet-mismatch a", "error subnet-mismatch b"]);
    }
    assert!(faults(&with(Some("192.168.7.9 netmask 0xffffff00"))).contains(&"warning subnet-shared b".into()));
}

#[test]
fn ifconfig_alone_shows_the_bridge_and_tells_a_phone_from_a_cable() {
    let [mut mac, _] = mesh();
    mac.bridge();
    let phone = "en30: flags=8863<UP> mtu 1500\n\tinet 169.254.1.2 netmask 0xffff0000\n\tstatus: active\n";
    let text = mac.render()["ifconfig.txt"].clone() + phone;
    let diagnosis = judge_files([("a", [("ifconfig.txt", text.clone())].into())]);
    assert_eq!(faults(&diagnosis), ["error thunderbolt-bridge a", "error port-no-address a"]);
    assert_eq!(diagnosis.findings[1].message, "en21 is cabled but has no address, because bridge0 holds it");
    assert!(with_code(&diagnosis, "not-thunderbolt")[0].message.starts_with("en30 "));
    assert!(!diagnosis.fix_script().contains("en30") && !diagnosis.fix_script().contains("vmenet0"));
    let inactive = text.replace("bridge0: flags=8863<UP,", "bridge0: flags=8822<");
    assert_eq!(faults(&judge_files([("a", [("ifconfig.txt", inactive)].into())])), ["error port-no-address a"]);
}

#[test]
fn a_file_that_is_missing_is_not_known_and_blames_nothing() {
    let macs = mesh::<3>();
    let names: Vec<_> = macs[0].render().into_keys().collect();
    for kept in 1..1 << names.len() {
        let mut hosts = macs.each_ref().map(|mac| (mac.name.as_str(), mac.render()));
        hosts[1].1.retain(|name, _| kept >> names.iter().position(|other| other == name).unwrap() & 1 == 1);
        assert_eq!(faults(&judge_files(hosts)), NONE, "{kept:b} of {names:?}");
    }
}

#[test]
fn settings_and_versions_are_judged() {
    let mut macs = mesh::<2>();
    macs[0].set("pmset.txt", "Battery Power:\n sleep 1\nAC Power:\n displaysleep 10\n sleep 0\n");
    macs[0].set("firewall.txt", "Firewall is enabled. (State = 1)");
    macs[0].set("sysctl.txt", "hw.memsize: 549755813888\niogpu.wired_limit_mb: 0\nmachdep.cpu.brand_string: Apple M3");
    macs[0].set("pyrosome.json", r#"{"build": {"version": "0.9.0", "kernels": "CPU NEON"}}"#);
    macs[1].set("pmset.txt", "AC Power:\n disksleep 0\n sleep 15 (sleep prevented by powerd)\n");
    macs[1].set("firewall.txt", "Firewall is blocking all non-essential incoming connections. (State = 2)");
    macs[1].set("sysctl.txt", "hw.memsize: 17179869184\niogpu.wired_limit_mb: 0");
    macs[1].set("sw_vers.txt", "ProductVersion: 26.3.1\nBuildVersion: 25D2");
    macs[1].set("pyrosome.json", r#"{"build": {"version": "0.10.0", "unused_cpu_features": ["I8MM"]}}"#);
    let diagnosis = judge(&macs);
    let expected = ["firewall b", "os-differs a", "version-differs a", "may-sleep b", "gpu-unused a"];
    assert_eq!(faults(&diagnosis), expected.map(|fault| format!("warning {fault}")));
    assert_eq!(with_code(&diagnosis, "cpu-features-unused").len(), 1);
    let limits: Vec<_> = with_code(&diagnosis, "wired-limit").iter().map(|finding| &finding.fix).collect();
    assert_eq!(limits, ["sudo sysctl iogpu.wired_limit_mb=498074"]);
}

#[test]
fn a_device_whose_second_port_is_the_active_one_is_not_down() {
    let mut macs = mesh::<2>();
    let second = "PORT_DOWN (1)\n\t\tport:\t2\n\t\t\tstate:\tPORT_ACTIVE (4)";
    let devices = macs[0].render()["ibv_devinfo.txt"].replace("PORT_ACTIVE (4)", second);
    macs[0].set("ibv_devinfo.txt", &devices);
    assert_eq!(faults(&judge(&macs)), NONE);
}
