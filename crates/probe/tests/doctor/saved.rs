use crate::fixtures::*;
use pyrosome_probe::{Examination, SavedError};
use serde_json::json;
use std::fs;

fn troubled() -> [Mac; 2] {
    let mut macs = mesh();
    macs[0].bridge();
    macs[1].ports[1].is_active = false;
    macs[1].set("pmset.txt", "AC Power:\n sleep 15\n");
    macs
}

#[test]
fn line_ends_a_byte_order_mark_and_lost_indentation_change_nothing() {
    let macs = troubled();
    let variants: [fn(&str) -> String; 3] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")),
        |text| text.lines().map(|line| format!("{} \n", line.trim())).collect(),
        |text| text.replace('\t', "    "),
    ];
    for vary in variants {
        let files = |mac: &Mac| mac.render().into_iter().map(|(name, text)| (name, vary(&text))).collect();
        assert_eq!(judge_files(macs.iter().map(|mac| (mac.name.as_str(), files(mac)))).findings, judge(&macs).findings);
    }
}

#[test]
fn no_cut_or_garbled_reading_causes_a_panic_or_loses_a_host() {
    let sysfs = "/sys/class/infiniband:\nx\n\nx/ports/1/gids/0:::ffff:1.2.3.4\n../infiniband_verbs/uverbs0/ibdev:x\n";
    let linux = Files::from([
        ("sysfs-infiniband.txt", sysfs.into()),
        ("ibv_devinfo-v.txt", "hca_id: x\nport: 1\nstate: PORT_ACTIVE\nGID[ 1]: ::ffff:1.2.3.4, RoCE v2\n".into()),
        ("nvidia-gpus.txt", "A, 1\n".into()),
        ("nvlink.txt", "GPU 0: A\nLink 0: 1 GB/s\n".into()),
    ]);
    let ([a, b], mut seed) = (troubled(), 1_u64);
    let mut below = |bound: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) as usize % bound
    };
    for _ in 0..200 {
        let mut hosts = [("a", a.render()), ("b", b.render()), ("c", linux.clone())];
        for text in hosts.iter_mut().flat_map(|host| host.1.values_mut()) {
            let start = below(text.len());
            let end = (start + below(40)).min(text.len());
            text.replace_range(start..end, ["", "é", "\n", "99999999999999999999", ":", "0", "/"][below(7)]);
        }
        let diagnosis = judge_files(hosts);
        assert!(diagnosis.hosts.len() == 3 && diagnosis.fix_script().contains("apply_3"));
    }
}

#[test]
fn saving_again_replaces_the_earlier_save_and_nothing_else() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("saved");
    let examination = |names: &[&str], file: &str| Examination {
        inventories: names
            .iter()
            .map(|name| json!({"name": name, "files": {file: "x", "../escape": "x"}}))
            .map(|inventory| serde_json::from_value(inventory).unwrap())
            .collect(),
        cluster: None,
    };
    let load = || Examination::load(&[folder.clone(), folder.clone()]).unwrap().inventories;
    examination(&["a", "../../b"], "pmset.txt").save(&folder).unwrap();
    assert_eq!(load().iter().map(|inventory| inventory.name.as_str()).collect::<Vec<_>>(), ["a", "../../b"]);
    fs::write(folder.join("notes.txt"), "mine").unwrap();
    examination(&["c"], "sysctl.txt").save(&folder).unwrap();
    assert!(load().len() == 1 && folder.join("notes.txt").exists() && !folder.join("pmset.txt").exists());
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);

    fs::write(root.path().join("sysctl.txt"), "mine").unwrap();
    assert!(matches!(examination(&["a"], "sysctl.txt").save(root.path()), Err(SavedError::InTheWay(_))));
    assert_eq!(fs::read_to_string(root.path().join("sysctl.txt")).unwrap(), "mine");
}

#[test]
fn utf_16_is_read_and_what_is_no_reading_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let (load, file) = (|| Examination::load(&[root.path().into()]), root.path().join("rdma_ctl.txt"));
    assert!(matches!(load(), Err(SavedError::NoHost(_))));
    fs::write(&file, "\u{feff}Disabled\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    assert_eq!(with_code(&pyrosome_probe::diagnose(&load().unwrap()), "rdma-disabled").len(), 1);
    fs::write(&file, "enabled\n".repeat(20_001)).unwrap();
    assert!(pyrosome_probe::diagnose(&load().unwrap()).findings[0].evidence.contains("20000 lines"));
    fs::File::create(&file).unwrap().set_len(1 << 30).unwrap();
    assert!(load().unwrap_err().to_string().contains("at most 4 MiB"));
}
