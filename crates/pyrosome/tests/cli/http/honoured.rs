//! What a request or a model asks for is honoured, or refused by name.
