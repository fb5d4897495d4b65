//! One pass over a JSON body as it arrives, which builds nothing. What is not JSON is left to the parser.

use crate::ApiError;

const MAX_DEPTH: usize = 100;
const MAX_VALUES: usize = 1 << 20;
/// What a value takes once it is parsed.
const VALUE_BYTES: usize = 72;
/// A field's name, a list and an object each take about as much as so many values.
const STRUCTURE_VALUES: usize = 5;
/// The fields in which the dialects send images, audio and files.
const MEDIA_FIELDS: [&str; 6] = ["data", "url", "image_url", "images", "file_data", "result"];
/// So much base64 in a row is no text.
const MIN_MEDIUM_BYTES: usize = 1024;
/// Encoders wrap base64 at 60, 64 or 76 bytes. Shorter lines are a list of words.
const MIN_LINE_BYTES: usize = 60;
/// A model sees this only if the field was not a medium after all.
const OMITTED: &[u8] = b"[base64 omitted]";

#[derive(Default)]
pub(crate) struct Scanner {
    pub kept: Vec<u8>,
    drops_media: bool,
    depth: usize,
    values: usize,
    /// Where the text of the open string starts in `kept`.
    string_start: Option<usize>,
    /// The start of an escape, which is kept or left out as a whole.
    escape: Vec<u8>,
    /// Whether the last string has the name of a medium's field, and whether that of the current field has.
    names_medium: bool,
    in_medium: bool,
    /// How many bytes of base64 have come in a row.
    run: usize,
}

fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() | matches!(byte, b'+' | b'/' | b'-' | b'_' | b'=')
}

impl Scanner {
    /// Roughly the memory that parsing will take, but for the text of strings.
    pub fn parsed_bytes(&self) -> usize {
        self.values * VALUE_BYTES
    }

    /// Leaves out the base64 of all media, also in what has come already.
    pub fn drop_media(&mut self) -> Result<(), ApiError> {
        if self.drops_media {
            return Ok(());
        }
        let earlier = std::mem::replace(self, Self { drops_media: true, ..Self::default() });
        self.push(&earlier.kept)?;
        self.push(&earlier.escape)
    }

    pub fn push(&mut self, mut chunk: &[u8]) -> Result<(), ApiError> {
        while let Some(&byte) = chunk.first() {
            let taken = match self.string_start {
                Some(start) => self.take_text(chunk, start),
                None => self.take_structure(byte).map(|()| 1)?,
            };
            chunk = &chunk[taken..];
        }
        Ok(())
    }

    fn take_structure(&mut self, byte: u8) -> Result<(), ApiError> {
        self.kept.push(byte);
        match byte {
            b'"' => self.string_start = Some(self.kept.len()),
            b',' => self.values += 1,
            b':' => (self.values, self.in_medium) = (self.values + STRUCTURE_VALUES, self.names_medium),
            b'[' | b'{' => (self.values, self.depth) = (self.values + STRUCTURE_VALUES, self.depth + 1),
            b']' | b'}' => (self.depth, self.in_medium) = (self.depth.saturating_sub(1), false),
            _ => {}
        }
        let problem = match self {
            Self { depth, .. } if *depth > MAX_DEPTH => format!("nests deeper than {MAX_DEPTH} levels"),
            Self { values, .. } if *values > MAX_VALUES => format!(
                "has more than {MAX_VALUES} values, counting {STRUCTURE_VALUES} more for each field, list and object"
            ),
            _ => return Ok(()),
        };
        Err(ApiError::invalid(format!("the body is not a valid request: it {problem}")))
    }

    /// Takes the first bytes of `chunk`, which is within a string, and says how many.
    fn take_text(&mut self, chunk: &[u8], start: usize) -> usize {
        let taken = match chunk[0] {
            byte if byte == b'\\' || !self.escape.is_empty() => {
                self.take_escaped(byte);
                return 1;
            }
            b'"' => {
                let text = &self.kept[start..];
                self.names_medium = self.drops_media && MEDIA_FIELDS.iter().any(|name| name.as_bytes() == text);
                self.string_start = None;
                1
            }
            _ if !self.in_medium => memchr::memchr2(b'"', b'\\', chunk).unwrap_or(chunk.len()),
            byte if is_base64(byte) => chunk.iter().position(|&byte| !is_base64(byte)).unwrap_or(chunk.len()),
            _ => 1,
        };
        self.keep(&chunk[..taken], is_base64(chunk[0]));
        taken
    }

    /// PHP escapes every `/`, and .NET every `+`.
    fn take_escaped(&mut self, byte: u8) {
        self.escape.push(byte);
        let continues_run = match &self.escape[1..] {
            [b'u', digits @ ..] if digits.len() == 4 => {
                str::from_utf8(digits).is_ok_and(|digits| u8::from_str_radix(digits, 16).is_ok_and(is_base64))
            }
            [] | [b'u', ..] => return,
            [b'n' | b'r'] => self.run >= MIN_LINE_BYTES,
            other => other == b"/",
        };
        let mut escape = std::mem::take(&mut self.escape);
        self.keep(&escape, continues_run);
        escape.clear();
        self.escape = escape;
    }

    fn keep(&mut self, bytes: &[u8], is_base64: bool) {
        let earlier = self.run;
        self.run = if is_base64 && self.in_medium { earlier + bytes.len() } else { 0 };
        if self.run < MIN_MEDIUM_BYTES {
            self.kept.extend_from_slice(bytes);
        } else if earlier < MIN_MEDIUM_BYTES {
            self.kept.truncate(self.kept.len() - earlier);
            self.kept.extend_from_slice(OMITTED);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn is_taken(body: &str) -> bool {
        Scanner::default().push(body.as_bytes()).is_ok()
    }

    #[test]
    fn structure_counts_and_brackets_and_commas_in_text_do_not() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(is_taken(&nested(MAX_DEPTH)) && !is_taken(&nested(MAX_DEPTH + 1)));
        let text = format!("\\\"{}{}\\", nested(500), ",".repeat(MAX_VALUES + 1));
        assert!(is_taken(&json!([text, text]).to_string()));
        for (item, most) in [("0,", 1_048_571), ("[],", 174_761), (r#"{"a":0},"#, 95_324)] {
            let list = |count| format!("[{}0]", item.repeat(count));
            assert!(is_taken(&list(most)) && !is_taken(&list(most + 1)), "{item}");
        }
    }

    fn without_media(body: &str, switch: usize) -> String {
        let (mut scanner, (before, after)) = (Scanner::default(), body.as_bytes().split_at(switch));
        assert!(scanner.push(before).is_ok() && scanner.drop_media().is_ok() && scanner.push(after).is_ok());
        String::from_utf8(scanner.kept).unwrap()
    }

    #[test]
    fn media_may_start_to_be_left_out_at_any_byte() {
        let body = |medium: &str| format!(r#"{{"text":"a\"b\\\n\u00e9","data":"{medium}"}}"#);
        let sent = body(&r"abc\/".repeat(250));
        for switch in 0..=sent.len() {
            assert_eq!(without_media(&sent, switch), body("[base64 omitted]"), "{switch}");
        }
    }

    #[test]
    fn escapes_within_base64_go_with_it_and_others_stay_whole() {
        let (line, words) = ("abcd".repeat(19), r"word\n".repeat(400));
        for (sent, kept) in [
            (format!(r"ab\u002B{}\u002b\/\u003D", line.repeat(20)), "[base64 omitted]"),
            (r"ab\u002B".repeat(400), "[base64 omitted]"),
            (format!(r"{line}\r\n").repeat(20), "[base64 omitted]"),
            (format!(r"\u00e9{}\u0022", line.repeat(20)), r"\u00e9[base64 omitted]\u0022"),
            (words.clone(), &words),
        ] {
            assert_eq!(without_media(&format!(r#"{{"data":"{sent}"}}"#), 0), format!(r#"{{"data":"{kept}"}}"#));
        }
    }

    #[test]
    fn only_the_base64_of_media_is_left_out_wherever_the_chunks_end() {
        let long = "ab/+".repeat(300);
        let body = |medium: &str| {
            let part = json!({"url": format!("data:image/png;base64,{medium}"), "text": long, "data": "a\"b\\"});
            json!([part, {"images": [medium, "AA==", medium]}, long]).to_string().replace('/', r"\/")
        };
        let sent = body(&long);
        for (size, late) in [1, 7, 1023, sent.len()].into_iter().flat_map(|size| [(size, 0), (size, 1500 / size)]) {
            let mut scanner = Scanner::default();
            for (index, chunk) in sent.as_bytes().chunks(size).enumerate() {
                assert!((index < late || scanner.drop_media().is_ok()) && scanner.push(chunk).is_ok());
            }
            assert_eq!(String::from_utf8_lossy(&scanner.kept), body("[base64 omitted]"), "{size}, {late}");
        }
    }
}
