//! The rules for strings in their quotes.

use super::lark::{Definition, Lark, Spelling, containing, literal};
use crate::regular::{Regex, Regular};
use crate::schema::Count;
use crate::syntax::Quotes;

/// A character of any string in JSON. Half a surrogate pair is none.
const CHARACTER: &str = concat!(
    r#"[^"\\\x00-\x1F]|\\["\\/bfnrt]|\\u(?:[0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"#,
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
);

#[derive(Default)]
pub(super) struct Strings {
    pub quotes: Quotes,
    /// That of the tagged value in which they stand. No string may spell it.
    pub closing_tag: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) enum Texts<'t> {
    /// Of such a length.
    Any(Count),
    Among(&'t Regular),
}

impl Strings {
    /// Returns the name of the rule.
    pub(super) fn write(&self, lark: &mut Lark, texts: Texts) -> String {
        if let Quotes::Marker(marker) = &self.quotes {
            let inside = match texts {
                Texts::Any(Count { least, most }) => lark.text(&Regular::of_length(least, most), &[marker]),
                Texts::Among(texts) => lark.text(texts, &[marker]),
            };
            let rest = lark.until(&inside, "", marker);
            return lark.rule(&format!("{} {rest}", lark.exact(marker)));
        }
        let repeated =
            |character: &str, length: Count| Regular::from(Regex::new(character).repeat(length.least, length.most));
        let mut spellings = vec![match texts {
            Texts::Any(length) => ("\"", repeated(CHARACTER, length), Spelling::Raw),
            Texts::Among(texts) => ("\"", texts.clone(), Spelling::InJsonString),
        }];
        // Templates leave line ends in Python's strings as they are.
        for quote in ["'", "\""].into_iter().filter(|_| self.quotes == Quotes::Python) {
            let inside = match texts {
                Texts::Any(length) => repeated(&format!(r#"[^{quote}\\]|\\["'\\nrt]"#), length),
                Texts::Among(texts) => texts.and(&Regular::new(&format!(r"[^{quote}\\]*"))),
            };
            spellings.push((quote, inside, Spelling::Raw));
        }
        let quoted = |(quote, inside, spelling): (&str, Regular, Spelling)| {
            let inside =
                self.closing_tag.iter().fold(inside, |all, tag| all.without(&containing(&Regular::literal(tag))));
            let body = format!("{0} {1} {0}", literal(quote), lark.texts(&inside, spelling));
            lark.define(Definition::Terminal, &body)
        };
        let terminals: Vec<_> = spellings.into_iter().map(quoted).collect();
        lark.rule(&terminals.join(" | "))
    }
}
