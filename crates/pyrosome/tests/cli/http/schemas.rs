//! Schemas and grammars, as clients write them.
