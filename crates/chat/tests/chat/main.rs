mod derived;
mod formats;
#[path = "../../../../tests/fuzzing.rs"]
mod fuzzing;
mod grammars;
mod histories;
mod model;
mod notations;
mod parser;
mod prompts;
mod reference;
mod schemas;
mod stream;
#[path = "../../../vocab/tests/vocab/support.rs"]
mod support;
mod template;

use pyrosome_vocab::Span;

fn text(spans: &[Span]) -> String {
    spans.iter().map(|span| span.text.as_str()).collect()
}
