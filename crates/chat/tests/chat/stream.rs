use pyrosome_chat::TextStream;

fn stream(stop: &[&str]) -> TextStream {
    TextStream::new(stop.iter().map(|text| text.to_string()).collect())
}

fn run<'a>(stop: &[&str], pieces: impl IntoIterator<Item = &'a [u8]>) -> (String, bool) {
    let mut stream = stream(stop);
    let text: String = pieces.into_iter().map(|piece| stream.push(piece)).collect();
    (text + &stream.finish(), stream.stopped())
}

#[test]
fn every_split_gives_the_same_text() {
    let cases: [(&[u8], &[&str], &str, bool); 7] = [
        ("a你好🦑".as_bytes(), &[""], "a你好🦑", false),
        ("你好。再见".as_bytes(), &["。再"], "你好", true),
        (b"aaab!", &["aab"], "a", true),
        (b"xabcd", &["abcd", "bc"], "xa", true),
        (b"one ST", &["STOP"], "one ST", false),
        (b"a\xff\xe4\xbdb\xf0\x9f", &[], "a\u{fffd}\u{fffd}b\u{fffd}", false),
        (b"a.\xf0\x9f", &["."], "a", true),
    ];
    for (bytes, stop, text, stopped) in cases {
        for second in 0..=bytes.len() {
            for first in 0..=second {
                let pieces = [&bytes[..first], &bytes[first..second], &bytes[second..]];
                assert_eq!(run(stop, pieces), (text.to_owned(), stopped), "{pieces:?}");
            }
        }
    }
}

#[test]
fn text_is_held_no_longer_than_needed() {
    let mut stream = stream(&["STOP"]);
    let pieces: [&[u8]; 5] = [b"a ST", b"O", b"NE \xc3", b"\xa9\xff", b"S"];
    assert_eq!(pieces.map(|piece| stream.push(piece)), ["a ", "", "STONE ", "é\u{fffd}", ""]);
    assert_eq!(stream.finish(), "S");
}

#[test]
fn random_streams_equal_decoding_all_at_once() {
    let mut state = 0x5eed_u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let atoms: [&[u8]; 7] = [b"a", b"b", "é".as_bytes(), "🦑".as_bytes(), b"\xf0\x9f", b"\x80", b"\xed\xa0"];
    let stops = ["ab", "aab", "baba", "é🦑", "🦑🦑a", "bb\u{fffd}"];
    for _ in 0..20_000 {
        let bytes: Vec<u8> = (0..below(16)).flat_map(|_| atoms[below(atoms.len())]).copied().collect();
        let stop: Vec<&str> = (0..below(4)).map(|_| stops[below(stops.len())]).collect();
        let whole = String::from_utf8_lossy(&bytes);
        let cut = (0..=whole.len())
            .filter_map(|end| whole.get(..end))
            .find_map(|start| stop.iter().filter_map(|stop| start.strip_suffix(stop)).min_by_key(|text| text.len()));
        let expected = (cut.unwrap_or(&whole).to_owned(), cut.is_some());
        assert_eq!(run(&stop, bytes.chunk_by(|_, _| below(3) > 0)), expected, "{bytes:?} {stop:?}");
    }
}
