//! One client learns nothing of another's prompts.
