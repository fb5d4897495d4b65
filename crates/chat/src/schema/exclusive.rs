//! `oneOf` is `anyOf` where nothing that is generated for one option fits another. This proves that.

use std::collections::{HashMap, HashSet};
use std::ptr;

use serde_json::Value;

use super::builder::{Builder, canonical};
use super::{Count, Flaw, Form, Member, Object, Shapes};
use crate::regular::Regular;

/// How far into objects a difference is looked for.
const MAX_DEPTH: usize = 3;

impl Builder<'_> {
    /// `options` has the shapes of each option, by the schema that has the `oneOf`.
    pub(super) fn check_exclusive(&self, options: &HashMap<*const Value, Vec<Shapes>>) -> Result<(), Flaw> {
        for (index, shape) in self.shapes.iter().enumerate() {
            for &(holder, chosen) in &shape.choices {
                for (other, shapes) in options[&ptr::from_ref(holder)].iter().enumerate() {
                    if other != chosen && self.may_fit(&[index], shapes, 0)? {
                        let cause =
                            format!("a value may fit both option {chosen} and option {other}, as only anyOf allows");
                        return Err(self.reader.locate(&holder["oneOf"], &cause));
                    }
                }
            }
        }
        Ok(())
    }

    /// False only if no value that is generated in one of these shapes fits one of the others.
    fn may_fit(&self, generated: &[usize], others: &[usize], depth: usize) -> Result<bool, Flaw> {
        for form in generated.iter().flat_map(|&shape| &self.forms[shape]) {
            for other in others.iter().flat_map(|&shape| &self.forms[shape]) {
                self.reader.budget.spend(1)?;
                if self.form_may_fit(form, other, depth)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn form_may_fit(&self, generated: &Form, other: &Form, depth: usize) -> Result<bool, Flaw> {
        let budget = self.reader.budget;
        Ok(match (generated, other) {
            (Form::Literals(first), Form::Literals(second)) => {
                budget.spend(first.len() + second.len() - 2)?;
                let first: HashSet<_> = first.iter().copied().map(canonical).collect();
                second.iter().any(|value| first.contains(&canonical(value)))
            }
            (Form::Literals(values), form) | (form, Form::Literals(values)) => {
                budget.spend(values.len())?;
                let words = Regular::words(values.iter().filter_map(|value| value.as_str()));
                let fits = |value: &&Value| match form {
                    Form::Number(numbers) => value.as_f64().is_some_and(|number| numbers.contains(number)),
                    Form::Array(_) => value.is_array(),
                    Form::Object(_) => value.is_object(),
                    _ => false,
                };
                values.iter().any(fits) || budget.has_any(&strings(form).and(&words))? != Some(false)
            }
            (Form::Number(first), Form::Number(second)) => first.may_meet(second),
            (Form::Array(first), Form::Array(second)) => {
                let meets = |own: Count, other: Count| own.allows(other.least);
                meets(first.count, second.count) && meets(second.count, first.count)
            }
            (Form::Object(first), Form::Object(second)) => {
                depth == MAX_DEPTH || self.object_may_fit(first, second, depth)?
            }
            _ => budget.has_any(&strings(generated).and(&strings(other)))? != Some(false),
        })
    }

    fn object_may_fit(&self, generated: &Object, other: &Object, depth: usize) -> Result<bool, Flaw> {
        for member in generated.members.iter().filter(|member| member.is_required) {
            let fits = match self.member(other, member.key)? {
                Some(same) => self.may_fit(&member.value, &same.value, depth + 1)?,
                None => !other.is_closed,
            };
            if !fits {
                return Ok(false);
            }
        }
        for member in other.members.iter().filter(|member| member.is_required) {
            let fits = match self.member(generated, member.key)? {
                Some(same) => same.is_required || self.may_fit(&same.value, &member.value, depth + 1)?,
                None => !generated.others.is_empty(),
            };
            if !fits {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn member<'o, 'a>(&self, object: &'o Object<'a>, key: &str) -> Result<Option<&'o Member<'a>>, Flaw> {
        self.reader.budget.spend(object.members.len() / 32)?;
        Ok(object.members.iter().find(|member| member.key == key))
    }
}

fn strings(form: &Form) -> Regular {
    match form {
        Form::Text(length) => Regular::of_length(length.least, length.most),
        Form::Matching(texts) => texts.clone(),
        _ => Regular::nothing(),
    }
}
