//! Turns anchors, word boundaries and lookaheads into intersections and differences.
//!
//! A pattern is read from its end. At each place, what may follow depends only on what came just before.

use super::pattern::{Pattern, TOO_LARGE, WORD};
use super::{Regex, Regular, class};

/// A counted group with an assertion is written out, and such groups may nest.
const MAX_STEPS: usize = 1000;

/// The texts that may follow a place.
#[derive(Clone)]
struct Rest {
    at_start: Regular,
    after_word: Regular,
    after_other: Regular,
}

impl Rest {
    fn always(texts: Regular) -> Self {
        Self { at_start: texts.clone(), after_word: texts.clone(), after_other: texts }
    }

    fn with(&self, other: &Self, join: impl Fn(&Regular, &Regular) -> Regular) -> Self {
        Self {
            at_start: join(&self.at_start, &other.at_start),
            after_word: join(&self.after_word, &other.after_word),
            after_other: join(&self.after_other, &other.after_other),
        }
    }
}

pub(super) fn resolve(pattern: &Pattern, anywhere: bool) -> Result<Regular, String> {
    let margin = if anywhere { Regular::anything() } else { Regular::literal("") };
    let rest = before(pattern, &Rest::always(margin.clone()), &mut 0)?;
    Ok(before_texts(&margin, &rest).at_start)
}

/// What may follow the place before `pattern`, if `rest` may follow the place after it.
fn before(pattern: &Pattern, rest: &Rest, steps: &mut usize) -> Result<Rest, String> {
    *steps += 1;
    if *steps > MAX_STEPS || [&rest.at_start, &rest.after_word, &rest.after_other].iter().any(|all| all.is_too_large())
    {
        return Err(TOO_LARGE.into());
    }
    let nothing = Rest::always(Regular::nothing());
    Ok(match pattern {
        Pattern::Plain(regex) => before_texts(&regex.clone().into(), rest),
        Pattern::Sequence(parts) => {
            parts.iter().rev().try_fold(rest.clone(), |rest, part| before(part, &rest, steps))?
        }
        Pattern::Either(options) => options
            .iter()
            .try_fold(nothing, |all, option| before(option, rest, steps).map(|one| all.with(&one, Regular::or)))?,
        Pattern::Repeat(inner, least, most) => (0..*most).rev().try_fold(rest.clone(), |later, count| {
            let more = before(inner, &later, steps)?;
            Ok::<_, String>(if count < *least { more } else { more.with(rest, Regular::or) })
        })?,
        Pattern::Start => Rest { at_start: rest.at_start.clone(), ..nothing },
        Pattern::End => rest.with(&nothing, |texts, none| match texts.matches_empty() {
            true => Regular::literal(""),
            false => none.clone(),
        }),
        Pattern::WordBoundary(holds) => {
            let word = Regular::from(Regex::one_of(&class(&WORD))).then(&Regular::anything());
            let other = Regular::anything().without(&word);
            let [same, changed] = if *holds { [other, word] } else { [word, other] };
            rest.with(&Rest { after_word: same, ..Rest::always(changed) }, Regular::and)
        }
        Pattern::Ahead(inner, holds) => {
            let seen = before(inner, &Rest::always(Regular::anything()), steps)?;
            rest.with(&seen, if *holds { Regular::and } else { Regular::without })
        }
    })
}

fn before_texts(texts: &Regular, rest: &Rest) -> Rest {
    if texts.is_empty_text() {
        return rest.clone();
    }
    if rest.after_word == rest.after_other {
        let mut result = Rest::always(texts.then(&rest.after_word));
        if texts.matches_empty() && rest.at_start != rest.after_word {
            result.at_start = texts.without(&Regular::literal("")).then(&rest.after_word).or(&rest.at_start);
        }
        return result;
    }
    let mut others = class(&WORD);
    others.negate();
    let ending = |last| texts.and(&Regular::anything().then(&Regex::one_of(&last).into()));
    let filled = Rest::always(ending(class(&WORD)).then(&rest.after_word).or(&ending(others).then(&rest.after_other)));
    if texts.matches_empty() { filled.with(rest, Regular::or) } else { filled }
}
