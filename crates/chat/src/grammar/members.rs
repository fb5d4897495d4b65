//! The rules for an object's members, in JSON and in tagged pairs alike. They come in the order of the schema, and
//! those that it does not list come last.

use super::lark::{Definition, Lark};
use crate::schema::Count;

/// The rules of each part.
pub(super) struct Members {
    /// Each with whether it is required.
    pub listed: Vec<(String, bool)>,
    pub other: Option<String>,
    pub count: Count,
    /// What stands before the first member, and before each later one.
    pub leads: [String; 2],
    pub end: String,
}

impl Members {
    /// From the first member's lead to the end. None if too few can be written, or the grammar is full.
    pub(super) fn write(&self, lark: &mut Lark) -> Option<String> {
        let Count { least, most } = self.count;
        // Members are counted as far as the count matters.
        let highest = most.unwrap_or(least).min(self.listed.len()).max(1);
        // By how many have come: the rule for the next member and all after it, and the same with its lead or the end.
        let mut next: Vec<_> = (0..=highest).map(|count| self.others(lark, count)).collect();
        let mut may_end = true;
        let mut rest: Vec<_> = (0..=highest).map(|count| self.rest(lark, count, &next[count], may_end)).collect();
        let mut required_before = self.listed.iter().filter(|(_, is_required)| *is_required).count();
        for (index, (member, is_required)) in self.listed.iter().enumerate().rev() {
            may_end &= !is_required;
            required_before -= usize::from(*is_required);
            for count in required_before.min(highest)..=index.min(highest) {
                let after = rest[highest.min(count + 1)].as_ref().filter(|_| self.count.allows(count + 1));
                let skipped = next[count].take().filter(|_| !is_required);
                next[count] = lark.either(after.map(|after| format!("{member} {after}")).into_iter().chain(skipped));
                rest[count] = self.rest(lark, count, &next[count], may_end);
            }
            if lark.is_full() {
                return None;
            }
        }
        rest.swap_remove(0)
    }

    fn rest(&self, lark: &mut Lark, count: usize, next: &Option<String>, may_end: bool) -> Option<String> {
        let more = next.as_ref().map(|next| format!("{} {next}", self.leads[count.min(1)]));
        lark.either(more.into_iter().chain((may_end && count >= self.count.least).then(|| self.end.clone())))
    }

    /// One or more members that are not listed. They may all have the same key, so they make up for only one.
    fn others(&self, lark: &mut Lark, count: usize) -> Option<String> {
        let other = self.other.as_ref().filter(|_| count + 1 >= self.count.least && self.count.allows(count + 1))?;
        let more = Count { least: 0, most: self.count.most.map(|most| most - count - 1) };
        let more = lark.repeat(Definition::Rule, &format!("{} {other}", self.leads[1]), more);
        Some(lark.rule(&format!("{other} {more} {}", self.end)))
    }
}
