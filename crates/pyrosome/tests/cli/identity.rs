//! What a model is known by: its weights, its files and its name.
