//! One client, or one mishap, does not harm the rest.
