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
    is_escaped: bool,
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
        self.push(&earlier.kept)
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
            byte if self.is_escaped => {
                self.is_escaped = false;
                // Some encoders escape every slash.
                self.keep(&[b'\\', byte], byte == b'/');
                return 1;
            }
            b'\\' => {
                self.is_escaped = true;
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
