//! The product as users meet it: real processes, on loopback or in network namespaces of their own.

mod chat;
mod cluster;
mod doctor;
mod experts;
mod failover;
mod faults;
mod guards;
mod instances;
mod libllama;
mod membership;
mod memory;
mod namespaces;
mod networks;
mod peers;
mod plan;
mod rdma;
mod run;
mod state;
mod support;
