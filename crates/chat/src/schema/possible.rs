//! Removes the forms that no value has, so that a model is never led where it cannot go on.

use std::collections::HashSet;

use super::builder::Builder;
use super::{Array, Count, Flaw, Form, Schema, Shapes};

impl<'a> Builder<'a> {
    pub(super) fn keep_possible(mut self, mut root: Shapes) -> Result<Schema<'a>, Flaw> {
        let (mut possible, mut has_grown) = (vec![false; self.forms.len()], true);
        while std::mem::take(&mut has_grown) {
            // Inner shapes were mostly found later, so one pass from the end settles nearly all.
            for (shape, forms) in self.forms.iter().enumerate().rev() {
                if !possible[shape] {
                    self.reader.budget.spend(forms.iter().map(size).sum())?;
                    possible[shape] = forms.iter().any(|form| is_possible(form, &possible));
                    has_grown |= possible[shape];
                }
            }
        }
        if !has_any(&root, &possible) {
            return Err(self.blame(&root, &possible));
        }
        let keep = |shapes: &mut Shapes| shapes.retain(|&shape| possible[shape]);
        for forms in &mut self.forms {
            forms.retain(|form| is_possible(form, &possible));
            for form in forms {
                match form {
                    Form::Array(array) => {
                        array.count = lengths(array, &possible);
                        array.first.iter_mut().chain([&mut array.rest]).for_each(keep);
                    }
                    Form::Object(object) => {
                        object.members.iter_mut().for_each(|member| keep(&mut member.value));
                        object.members.retain(|member| !member.value.is_empty());
                        object.others.iter_mut().for_each(|(_, value)| keep(value));
                        object.others.retain(|(_, value)| !value.is_empty());
                    }
                    _ => {}
                }
            }
        }
        keep(&mut root);
        Ok(Schema { shapes: self.forms, root })
    }

    /// Follows required properties to the innermost that no value fits.
    fn blame<'s>(&'s self, mut shapes: &'s [usize], possible: &[bool]) -> Flaw {
        const CAUSE: &str = "no value fits it";
        let (mut place, mut seen) = (None, HashSet::new());
        while let Some(&shape) = shapes.first().filter(|shape| seen.insert(**shape)) {
            let members = self.forms[shape].iter().flat_map(|form| match form {
                Form::Object(object) => &object.members[..],
                _ => &[],
            });
            let mut lacking = members.filter(|member| member.is_required && !has_any(&member.value, possible));
            let Some(member) = lacking.next() else { break };
            (place, shapes) = (member.schema.or(place), &member.value);
        }
        place.map_or_else(|| Flaw::whole(CAUSE), |place| self.reader.locate(place, CAUSE))
    }
}

fn size(form: &Form) -> usize {
    match form {
        Form::Array(array) => 1 + array.first.len(),
        Form::Object(object) => 1 + object.members.len(),
        _ => 1,
    }
}

fn has_any(shapes: &[usize], possible: &[bool]) -> bool {
    shapes.iter().any(|&shape| possible[shape])
}

/// An array ends before its first item that has no value.
fn lengths(array: &Array, possible: &[bool]) -> Count {
    let end = array.first.iter().chain([&array.rest]).position(|item| !has_any(item, possible));
    end.map_or(array.count, |end| array.count.at_most(end))
}

fn is_possible(form: &Form, possible: &[bool]) -> bool {
    match form {
        Form::Array(array) => lengths(array, possible).is_possible(),
        Form::Object(object) => {
            let required = || object.members.iter().filter(|member| member.is_required);
            let listed = object.members.iter().filter(|member| has_any(&member.value, possible)).count();
            let has_others = object.others.iter().any(|(_, value)| has_any(value, possible));
            required().all(|member| has_any(&member.value, possible))
                && object.count.allows(required().count().max(object.count.least))
                && listed + usize::from(has_others) >= object.count.least
        }
        _ => true,
    }
}
