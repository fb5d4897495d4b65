use super::*;

const FILE: &str = r#"{
  "nodes": [
    {"name": "a", "memory": "512GiB", "bandwidth": "800GB/s", "compute": "26TFLOP/s"},
    {"name": "b", "memory": "64G", "bandwidth": 1e11, "compute": "2 TFLOPS", "comment": "the old one",
     "gpus": [{"memory": "24GB", "bandwidth": "1TB/s", "compute": "80TFLOP/s"}]}
  ],
  "links": [{"between": ["a", "b"], "kind": "rdma", "latency": "5us", "bandwidth": "8GB/s"}]
}"#;

#[test]
fn a_description_gives_machines_and_links() {
    let topology = read_topology(FILE.as_bytes()).unwrap();
    let a = &topology.machines[0];
    assert_eq!((a.free_bytes, a.speed.bytes_per_s, a.speed.flops), (512 * GIB, 800e9, 26e12));
    assert_eq!(topology.links, [Link { between: [0, 1], kind: LinkKind::Rdma, latency_s: 5e-6, bytes_per_s: 8e9 }]);
    let ranking = rank(&llama(), &topology, &Options::default());
    let gpu = &topology.machines[1].gpus[0];
    assert_eq!((gpu.free_bytes, gpu.speed.bytes_per_s, gpu.speed.flops, gpu.unified), (24 * GIB, 1e12, 80e12, false));
    let waiting = read_topology(FILE.replace(r#""24GB","#, r#""24GB", "wait": "0.5ms","#).as_bytes());
    assert_eq!(
        [a.speed.wait_s, gpu.speed.wait_s, waiting.unwrap().machines[1].gpus[0].speed.wait_s],
        [0.0, 40e-6, 5e-4]
    );
    assert!(ranking.plans[0].ranks.iter().any(|rank| (rank.name.as_str(), rank.device()) == ("b", "GPU0")));
}

#[test]
fn encoding_line_ends_and_letter_case_change_nothing() {
    let wide = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{FILE}").encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    let shouted = FILE.to_uppercase().replace(": \"A\"", ": \" a \"").replace(": \"B\"", ": \"b\"");
    let texts = [format!("\u{feff}{FILE}\n\n"), FILE.replace('\n', "\r\n"), shouted].map(String::into_bytes);
    for bytes in texts.into_iter().chain([wide(u16::to_le_bytes), wide(u16::to_be_bytes)]) {
        assert_eq!(read_topology(&bytes).unwrap(), read_topology(FILE.as_bytes()).unwrap());
    }
}

#[test]
fn a_fault_is_named_by_its_path() {
    for (from, to, expected) in [
        (r#""64G""#, r#""lots""#, r#"nodes[1].memory is "lots"; give a size"#),
        (r#""memory": "512GiB","#, "", "nodes[0].memory is missing; give a size"),
        (r#""1TB/s""#, "-3", "nodes[1].gpus[0].bandwidth is -3; give a rate"),
        (r#""name": "b""#, r#""name": "A""#, "nodes[1].name is \"A\"; give each node a name of its own"),
        (r#""name": "b""#, r#""name": "b", "Name": "c""#, "nodes[1].name is given twice"),
        (r#""links""#, r#""link""#, "the description has the unknown field \"link\"; use nodes, links"),
        (r#"["a", "b"]"#, r#"["a", "c"]"#, "links[0].between[1] is \"c\"; give the name of one of the nodes"),
        (r#"["a", "b"]"#, r#"["a", "a"]"#, "name two different nodes"),
        (r#""rdma""#, r#""wifi""#, "links[0].kind is \"wifi\"; choose shm, tcp or rdma"),
        (r#""5us""#, "5", "links[0].latency is 5; give a time with its unit"),
        (r#""5us","#, r#""5us""#, "is not JSON: expected `,` or `}` at line 7"),
        (FILE, "[]", "the description is []; give an object with nodes, links"),
        (FILE, r#"{"nodes": []}"#, "list at least one node"),
        (FILE, &json!({"nodes": vec![0; 257]}).to_string(), "nodes has 257 entries; give 256 at most"),
        (FILE, &" ".repeat(MAX_DESCRIPTION_BYTES + 1), "larger than 8 MiB"),
    ] {
        let error = read_topology(FILE.replace(from, to).as_bytes()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!(read_topology(b"\xC3\x28").unwrap_err().to_string().contains("UTF-8"));
    assert!((0..FILE.len()).all(|length| read_topology(&FILE.as_bytes()[..length]).is_err()));
}

#[test]
fn a_figure_that_could_be_misread_is_refused() {
    for (from, to, expected) in [
        (r#""800GB/s""#, "819", "nodes[0].bandwidth is 819; add its unit"),
        (r#""800GB/s""#, r#""819000""#, "nodes[0].bandwidth is \"819000\"; add its unit"),
        (r#""64G""#, "64", "nodes[1].memory is 64; add its unit"),
        (r#""24GB""#, "24576", "nodes[1].gpus[0].memory is 24576; add its unit"),
        (r#""26TFLOP/s""#, "26.5", "nodes[0].compute is 26.5; add its unit"),
        (r#""8GB/s""#, "10", "links[0].bandwidth is 10; add its unit"),
        (r#""8GB/s""#, r#""10G""#, "links[0].bandwidth is \"10G\"; say whether it counts bits or bytes"),
        (r#""64G""#, r#""64G", "memory": "8G""#, "nodes[1].memory is given twice"),
        (r#""links""#, r#""nodes": [], "links""#, "nodes is given twice"),
    ] {
        let error = read_topology(FILE.replace(from, to).as_bytes()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_small_b_means_bits_also_after_a_binary_prefix() {
    let topology = read_topology(FILE.replace(r#""8GB/s""#, r#""8Gib/s""#).as_bytes()).unwrap();
    assert_eq!(topology.links[0].bytes_per_s, GIB as f64);
}

#[test]
fn a_fault_is_named_by_its_line() {
    for (from, to, line) in [
        (r#""64G""#, r#""lots""#, 4),
        (r#""memory": "512GiB","#, "", 3),
        (r#""1TB/s""#, "-3", 5),
        (r#""24GB","#, "\"24GB\",\n\"Memory\": 1,", 6),
        (r#""links""#, r#""link""#, 7),
        (r#"["a", "b"]"#, "[\"a\",\n\"c\"]", 8),
    ] {
        let text = FILE.replace(from, to);
        for text in [format!("\u{feff}{}", text.replace('\n', "\r\n")), text] {
            let error = read_topology(text.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(&format!("line {line}: ")), "{error}");
        }
    }
}
