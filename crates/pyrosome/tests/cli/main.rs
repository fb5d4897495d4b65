//! The product as users meet it: real processes on loopback.

mod chat;
mod cluster;
mod faults;
mod guards;
mod peers;
mod run;
mod support;
