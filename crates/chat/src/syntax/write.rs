//! Calls as text, for a template that cannot write them and for the example in a system prompt.

use serde_json::Value;

use super::{Arguments, CallSyntax, ID, INDEX, Literals, NAME, Quotes, Syntax, Tags, known};
use crate::json::dumps;
use crate::python;
use crate::schema::Kind;

impl Syntax {
    /// From each call's name and arguments.
    pub(crate) fn write(&self, calls: &[(&str, &Value)]) -> String {
        // A call that is a message of its own cannot stand in another's text.
        if self.turn.messages.is_some() { known::hermes().write(calls) } else { self.calls.write(calls) }
    }
}

impl CallSyntax {
    fn write(&self, calls: &[(&str, &Value)]) -> String {
        let write = |(index, (name, arguments)): (usize, &(&str, &Value))| {
            let fill = |text: &String| {
                text.replace(ID, &format!("call{index:05}")).replace(INDEX, &index.to_string()).replace(NAME, name)
            };
            let [before, after] =
                self.envelope.as_ref().map(|envelope| envelope.text.each_ref().map(fill)).unwrap_or_default();
            let arguments = match &self.arguments {
                Arguments::Json | Arguments::IndentedJson => dumps(arguments),
                Arguments::Literals(literals) => literals.write(arguments),
                Arguments::Tags(tags) => tags.write(arguments),
            };
            [&*self.call[0], &fill(&self.head), &before, &arguments, &after, &self.call[1]].concat()
        };
        let calls: Vec<_> = calls.iter().enumerate().map(write).collect();
        [&*self.section[0], &calls.join(self.separator.as_deref().unwrap_or("\n")), &self.section[1]].concat()
    }
}

impl Literals {
    fn write(&self, arguments: &Value) -> String {
        let member = |(key, value): (&String, &Value)| {
            let value = match (&self.quotes, value) {
                (Quotes::Marker(quote), Value::String(text)) => format!("{quote}{text}{quote}"),
                (Quotes::Python, _) => python::word(value).map_or_else(|| dumps(value), str::to_owned),
                _ => dumps(value),
            };
            format!("{key}{}{value}", self.assign)
        };
        let members: Vec<_> = arguments.as_object().into_iter().flatten().map(member).collect();
        format!("{}{}{}", self.brackets[0], members.join(", "), self.brackets[1])
    }
}

impl Tags {
    fn write(&self, arguments: &Value) -> String {
        let Self { key_open, padding: [before, after], close, .. } = self;
        let pair = |(key, value): (&String, &Value)| {
            let text = value.as_str().map_or_else(|| dumps(value), str::to_owned);
            let again = self.after_key.as_ref().map(|end| format!("{key}{end}")).unwrap_or_default();
            format!("{key_open}{key}{}{before}{text}{after}{close}{again}", self.open(Kind::of(value)))
        };
        arguments.as_object().into_iter().flatten().map(pair).collect::<Vec<_>>().join(&self.separator)
    }
}
