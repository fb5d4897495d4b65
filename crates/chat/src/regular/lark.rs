//! Writes a Lark grammar without recursion as a pattern.
//!
//! llguidance reads Lark only for raw text, and keeps its reader private. A tool's input may stand in a JSON string.

use std::collections::HashMap;

use super::MAX_BYTES;
use super::pattern::TOO_LARGE;

const MAX_DEPTH: usize = 100;
/// A grammar gives back so many times its size to the limit, so that a history may repeat an ordinary one without end.
const ORDINARY_GROWTH: usize = 4;
/// The terminals of Lark's `common`.
const COMMON: [(&str, &str); 27] = [
    ("DIGIT", "[0-9]"),
    ("HEXDIGIT", "[0-9a-fA-F]"),
    ("INT", "[0-9]+"),
    ("SIGNED_INT", "[+-]?[0-9]+"),
    ("DECIMAL", r"[0-9]+\.[0-9]*|\.[0-9]+"),
    ("_EXP", "[eE][+-]?[0-9]+"),
    ("FLOAT", r"[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("SIGNED_FLOAT", r"[+-]?(?:[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"),
    ("NUMBER", r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("SIGNED_NUMBER", r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("_STRING_INNER", r"[^\n]*"),
    ("_STRING_ESC_INNER", r"(?:[^\\\n]|\\.)*"),
    ("ESCAPED_STRING", r#""(?:[^"\\\n]|\\.)*""#),
    ("LCASE_LETTER", "[a-z]"),
    ("UCASE_LETTER", "[A-Z]"),
    ("LETTER", "[a-zA-Z]"),
    ("WORD", "[a-zA-Z]+"),
    ("CNAME", "[_a-zA-Z][_a-zA-Z0-9]*"),
    ("WS_INLINE", r"[ \t]+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("CR", r"\r"),
    ("LF", r"\n"),
    ("NEWLINE", r"(?:\r?\n)+"),
    ("SH_COMMENT", r"#[^\n]*"),
    ("CPP_COMMENT", r"//[^\n]*"),
    ("C_COMMENT", r"/\*[^*]*\*+(?:[^/*][^*]*\*+)*/"),
    ("SQL_COMMENT", r"--[^\n]*"),
];

/// Reads a definition again at each mention.
struct Expander<'a> {
    /// The source from the start of each definition's body.
    bodies: HashMap<&'a str, &'a str>,
    /// The terminal of `common` that each new name stands for.
    aliases: HashMap<&'a str, &'a str>,
    /// A pattern for what may stand between terminals.
    ignored: String,
    rest: &'a str,
    /// The definitions being read, with an empty name for each group.
    open: Vec<&'a str>,
    room: &'a mut usize,
}

/// Holds several grammars to one limit, since a few lines can stand for a vast pattern.
pub struct LarkPatterns {
    room: usize,
}

impl Default for LarkPatterns {
    fn default() -> Self {
        Self { room: MAX_BYTES }
    }
}

impl LarkPatterns {
    /// The pattern for the texts of the rule `start`, without anchors, or why there is none.
    pub fn write(&mut self, source: &str) -> Result<String, String> {
        self.room = MAX_BYTES.min(self.room + ORDINARY_GROWTH * source.len());
        let (bodies, rest, mut ignores) = (HashMap::new(), source.trim_start_matches('\u{feff}'), Vec::new());
        let (aliases, ignored) = Default::default();
        let mut expander = Expander { bodies, aliases, ignored, rest, open: Vec::new(), room: &mut self.room };
        expander.spend(source.len())?;
        while !expander.rest.is_empty() {
            if expander.take("%ignore") {
                ignores.push(expander.rest);
            } else if expander.take("%import") {
                expander.import();
            } else if !expander.rest.starts_with(['|', '\n']) {
                expander.definition()?;
            }
            expander.rest = expander.rest.split_once('\n').unwrap_or_default().1;
        }
        let ignores =
            ignores.into_iter().map(|body| expander.within("IGNORED", body)).collect::<Result<Vec<_>, _>>()?;
        if !ignores.is_empty() {
            expander.ignored = format!("(?:{})*", ignores.join("|"));
        }
        Ok(expander.mention("start")? + &expander.ignored)
    }
}

impl<'a> Expander<'a> {
    fn spend(&mut self, bytes: usize) -> Result<(), String> {
        *self.room = self.room.checked_sub(bytes).ok_or(TOO_LARGE)?;
        Ok(())
    }

    fn unexpected(&self) -> String {
        match self.rest.lines().next().unwrap_or_default() {
            "" => "a rule is not complete; write each like `start: \"yes\" | \"no\"`".to_owned(),
            rest => format!("it has {rest:?}, which is not supported there"),
        }
    }

    /// Passes blanks and a comment, but no line end.
    fn skip_blanks(&mut self) {
        self.rest = self.rest.trim_start_matches([' ', '\t', '\r']);
        if self.rest.starts_with("//") || self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|next| next != '\n');
        }
    }

    fn take(&mut self, text: &str) -> bool {
        self.skip_blanks();
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn word(&mut self) -> &'a str {
        self.skip_blanks();
        let end = self.rest.find(|next: char| !next.is_ascii_alphanumeric() && next != '_');
        let word;
        (word, self.rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        word
    }

    /// The terminals of `common` need no import under their own names.
    fn import(&mut self) {
        let name = if self.take("common.") { self.word() } else { return };
        if self.take("->") {
            let alias = self.word();
            self.aliases.insert(alias, name);
        }
    }

    fn definition(&mut self) -> Result<(), String> {
        if self.rest.is_empty() {
            return Ok(());
        }
        // These signs and a priority shape only Lark's tree.
        self.rest = self.rest.trim_start_matches(['?', '!']);
        let name = self.word();
        if self.take(".") {
            self.word();
        }
        if name.is_empty() || !self.take(":") {
            return Err(self.unexpected());
        }
        self.bodies.insert(name, self.rest);
        Ok(())
    }

    fn mention(&mut self, name: &'a str) -> Result<String, String> {
        let imported = self.aliases.get(name).copied().unwrap_or(name);
        match (self.bodies.get(name), COMMON.iter().find(|common| common.0 == imported)) {
            _ if self.open.contains(&name) => Err(format!("`{name}` is recursive; write it with `*` or `+`")),
            (Some(body), _) => self.within(name, body),
            (None, Some((_, pattern))) => self.spend(pattern.len()).map(|()| format!("(?:{pattern})")),
            (None, None) => Err(format!("it does not define `{name}`")),
        }
    }

    fn within(&mut self, name: &'a str, body: &'a str) -> Result<String, String> {
        let after = std::mem::replace(&mut self.rest, body);
        let pattern = self.options(name)?;
        if !self.rest.is_empty() && !self.rest.starts_with('\n') {
            return Err(self.unexpected());
        }
        self.spend(body.len() - self.rest.len())?;
        self.rest = after;
        Ok(pattern)
    }

    fn options(&mut self, name: &'a str) -> Result<String, String> {
        if self.open.len() == MAX_DEPTH {
            return Err(TOO_LARGE.into());
        }
        self.open.push(name);
        let mut options = vec![self.sequence()?];
        loop {
            let end = self.rest;
            while self.take("\n") {}
            self.spend(end.len() - self.rest.len())?;
            if !self.take("|") {
                self.rest = end;
                break;
            }
            options.push(self.sequence()?);
        }
        self.open.pop();
        Ok(if options.len() == 1 { options.remove(0) } else { format!("(?:{})", options.join("|")) })
    }

    fn sequence(&mut self) -> Result<String, String> {
        let mut pattern = String::new();
        loop {
            if self.take("->") {
                self.word();
                self.skip_blanks();
            }
            if self.rest.is_empty() || self.rest.starts_with(['\n', '|', ')', ']']) {
                return Ok(pattern);
            }
            let atom = self.atom()?;
            pattern += &self.quantifier()?.map(|count| format!("(?:{atom}){count}")).unwrap_or(atom);
        }
    }

    fn quantifier(&mut self) -> Result<Option<String>, String> {
        let (least, most) = if self.take("~") {
            let least = self.word();
            (least, if self.take("..") { self.word() } else { least })
        } else if self.take("{") {
            let least = self.word();
            let most = if self.take(",") { self.word() } else { least };
            self.take("}").then_some((least, most)).ok_or_else(|| self.unexpected())?
        } else {
            return Ok(["?", "*", "+"].into_iter().find(|sign| self.take(sign)).map(str::to_owned));
        };
        let are_numbers = least.bytes().chain(most.bytes()).all(|byte| byte.is_ascii_digit());
        are_numbers.then(|| Some(format!("{{{least:0>1},{most}}}"))).ok_or_else(|| self.unexpected())
    }

    fn atom(&mut self) -> Result<String, String> {
        let is_terminal = |name: &str| name.trim_start_matches('_').starts_with(char::is_uppercase);
        for (open, close) in [("(", ")"), ("[", "]")] {
            if self.take(open) {
                let inner = self.options("")?;
                let pattern = if open == "[" { format!("(?:{inner})?") } else { inner };
                return self.take(close).then_some(pattern).ok_or_else(|| self.unexpected());
            }
        }
        let terminal = if self.rest.starts_with('/') {
            let regex = self.delimited(b'/')?;
            format!("(?{}:{})", self.flags(), &regex[1..regex.len() - 1])
        } else if self.rest.starts_with('"') {
            let text = self.string()?;
            match self.flags() {
                "" if self.take("..") => format!("[{text}-{}]", self.string()?),
                "" => text,
                flags => format!("(?{flags}:{text})"),
            }
        } else {
            match self.word() {
                "" => return Err(self.unexpected()),
                name if is_terminal(name) => self.mention(name)?,
                name => return self.mention(name),
            }
        };
        if self.open.iter().any(|name| is_terminal(name)) {
            return Ok(terminal);
        }
        self.spend(self.ignored.len())?;
        Ok(self.ignored.clone() + &terminal)
    }

    fn flags(&mut self) -> &'a str {
        if self.rest.starts_with(char::is_lowercase) { self.word() } else { "" }
    }

    /// As a pattern.
    fn string(&mut self) -> Result<String, String> {
        self.skip_blanks();
        let quoted = self.delimited(b'"')?;
        let text: String = serde_json::from_str(quoted).map_err(|_| format!("{quoted} is not a string as in JSON"))?;
        Ok(regex_syntax::escape(&text))
    }

    /// With both delimiters.
    fn delimited(&mut self, delimiter: u8) -> Result<&'a str, String> {
        let (bytes, mut at) = (self.rest.as_bytes(), 1);
        while bytes.first() == Some(&delimiter) && at < bytes.len() {
            if bytes[at] == delimiter {
                let text;
                (text, self.rest) = self.rest.split_at(at + 1);
                return Ok(text);
            }
            at += if bytes[at] == b'\\' { 2 } else { 1 };
        }
        Err(self.unexpected())
    }
}

#[cfg(test)]
mod tests {
    use super::super::Regular;
    use super::*;
    use llguidance::api::TopLevelGrammar;
    use llguidance::toktrie::ApproximateTokEnv;
    use llguidance::{Matcher, ParserFactory};

    #[test]
    fn a_pattern_takes_the_texts_that_llguidance_takes_for_its_grammar() {
        let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
        factory.quiet();
        for (grammar, texts) in [
            (
                "// Sums\r\n?start: term (SIGN term)* -> sum\r\n\r\n  | \"none\"i // Or nothing\r\n\
                 term: [\"$\"] INT\r\nSIGN: \"+\" | \"/\"\r\n%import common.INT",
                &["1+$22/3", "NoNe", "1+", "$", "", "none1"][..],
            ),
            (
                "start: (\"a\"..\"c\") ~ 2..3 /x\\/|y/i \"\\\"|\\n\"{2} END?\nEND: \"#\" \"//\"",
                &["abX/\"|\n\"|\n", "abcy\"|\n\"|\n#//", "ay\"|\n\"|\n", "ady\"|\n\"|\n", "aby\"|\n"],
            ),
            (
                "start: head? line+\nhead: /[ \\t]*\\/\\/ @[^\\r\\n]*/ LF\nline: (\"+\" | \" \") /(.*)/ LF -> row\n\
                 %import common.LF",
                &["\t// @a\n+é\n \n", "+\n", "+a", "// @a\n", "-a\n"],
            ),
            ("start: \"(\" PAIR+ \")\"\nPAIR: \"a\" \"b\"\n%ignore \" \"", &["( ab  abab )", "(a b)", "()"]),
            (
                "start: N \":\" (FLOAT | \"s\" SIGNED_FLOAT | \"x\" _EXP)\n%import common.INT -> N\n\
                 %import common (FLOAT, SIGNED_FLOAT, _EXP)",
                &["12:1.5", "1:2", "1:2e-3", "1:.5E1", "1:-1.", "1:s-1.", "1:s-1", "1:s+1e1", "1:xe+2", "a:1.5"],
            ),
            (
                "start: SH_COMMENT | CPP_COMMENT | C_COMMENT | SQL_COMMENT\n\
                 %import common (SH_COMMENT, CPP_COMMENT, C_COMMENT, SQL_COMMENT)",
                &["# a", "// a", "-- a", "// a\nb", "/* a\n* b **/", "/* a */ */", "/*/", "- a"],
            ),
        ] {
            let pattern = LarkPatterns::default().write(grammar).unwrap();
            let mut ours = Regular::matching(&pattern).unwrap().automaton().unwrap();
            for (index, text) in texts.iter().enumerate() {
                let mut theirs = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar.into())));
                let tokens: Vec<_> = text.bytes().map(u32::from).collect();
                let is_taken = theirs.consume_tokens(&tokens).is_ok() && theirs.is_accepting().unwrap();
                assert!(is_taken || index > 0, "{:?}", theirs.get_error());
                assert_eq!(ours.is_match(text), is_taken, "{text:?} in {pattern}");
            }
        }
    }

    #[test]
    fn an_ordinary_grammar_may_come_again_and_again_and_a_vast_one_may_not() {
        let mut patterns = LarkPatterns::default();
        assert!((0..20_000).all(|_| patterns.write("start: line line\nline: /.+/ LF").is_ok()));
        let vast = format!("start:{}\nline:{}", " line".repeat(200), " LF".repeat(200));
        assert!(patterns.write(&vast).is_ok() && patterns.write(&vast).is_err());
    }

    #[test]
    fn what_no_pattern_can_say_is_named() {
        let doubling: String = (0..60).map(|level| format!("r{level}: r{0} r{0}\n", level + 1)).collect();
        for (grammar, cause) in [
            ("start: \"(\" start? \")\"", "`start` is recursive"),
            ("start: other", "does not define `other`"),
            ("start: %json {}", "%json"),
            ("start: (\"a\"", "not complete"),
            ("start: \"é\\", "not supported"),
            (&format!("start: r0\n{doubling}r60:"), TOO_LARGE),
            (&format!("start: {}", "(".repeat(9999)), TOO_LARGE),
        ] {
            assert!(LarkPatterns::default().write(grammar).is_err_and(|error| error.contains(cause)), "{cause}");
        }
    }
}
