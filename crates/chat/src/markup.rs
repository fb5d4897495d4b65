//! A syntax in one model's tokens.

use std::cmp::Reverse;

use pyrosome_vocab::Vocabulary;

use crate::syntax::Syntax;

pub(crate) struct Markup {
    pub syntax: Syntax,
    /// The special tokens in it.
    pub specials: Vec<(String, u32)>,
}

/// A character of an answer. A model that spells out a special token is quoting it, so the two must differ.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Letter {
    pub character: char,
    pub is_special: bool,
}

impl Markup {
    pub(crate) fn new(syntax: Syntax, vocabulary: &Vocabulary) -> Self {
        let texts = syntax.texts();
        let is_used = |special: &&str| !special.trim().is_empty() && texts.iter().any(|text| text.contains(special));
        let specials = vocabulary.special_texts().filter(is_used);
        let specials = specials.filter_map(|text| Some((text.to_owned(), vocabulary.special_token(text)?))).collect();
        Self { syntax, specials }
    }

    /// For a model of which nothing is special.
    pub(crate) fn spelled(syntax: Syntax) -> Self {
        Self { syntax, specials: Vec::new() }
    }

    pub(crate) fn is_special(&self, token: &str) -> bool {
        self.specials.iter().any(|(text, _)| text == token)
    }

    /// The first special token in the text: where it starts, its text and its id.
    pub(crate) fn first_special(&self, text: &str) -> Option<(usize, &str, u32)> {
        let found = self.specials.iter().filter_map(|(special, id)| Some((text.find(special)?, special.as_str(), *id)));
        found.min_by_key(|(start, special, _)| (*start, Reverse(special.len())))
    }

    pub(crate) fn starts_special(&self, text: &str) -> bool {
        matches!(self.first_special(text), Some((0, ..)))
    }

    /// Markup as the model writes it.
    pub(crate) fn letters(&self, mut text: &str) -> Vec<Letter> {
        let mut all = Vec::new();
        while let Some((start, special, _)) = self.first_special(text) {
            all.extend(letters(&text[..start], false).chain(letters(special, true)));
            text = &text[start + special.len()..];
        }
        all.extend(letters(text, false));
        all
    }
}

pub(crate) fn letters(text: &str, is_special: bool) -> impl Iterator<Item = Letter> {
    text.chars().map(move |character| Letter { character, is_special })
}

pub(crate) fn spell(letters: &[Letter]) -> String {
    letters.iter().map(|letter| letter.character).collect()
}
