//! Nothing in an agent's history ends its session.
