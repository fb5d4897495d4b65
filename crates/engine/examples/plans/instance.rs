//! Runners that carry out a plan, without nodes.

use crate::{Result, Setup, Subject};
use pyrosome_comm::ClusterKey;
use pyrosome_engine::runner::{self, FromRunner, Join, ToRunner};
use pyrosome_engine::{RankConfig, Request, Task};
use pyrosome_planner::Plan;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

struct Runner(Child);

impl Runner {
    fn send(&mut self, message: &impl serde::Serialize) -> Result<()> {
        Ok(self.0.stdin.as_mut().ok_or("no pipe")?.write_all(&runner::encode(message)?)?)
    }

    fn receive(&mut self) -> Result<FromRunner> {
        let (output, mut header) = (self.0.stdout.as_mut().ok_or("no pipe")?, [0; 4]);
        loop {
            output.read_exact(&mut header)?;
            let mut body = vec![0; runner::body_length(header)?];
            output.read_exact(&mut body)?;
            match runner::decode(&body)? {
                FromRunner::Failed { message, .. } => return Err(message.into()),
                FromRunner::Alive => {}
                message => return Ok(message),
            }
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.0.wait();
    }
}

pub struct Instance {
    runners: Vec<Runner>,
    requests: u64,
}

impl Instance {
    pub fn start(subject: &Subject, setup: Setup, plan: &Plan) -> Result<Self> {
        let (binary, key) = (std::env::current_exe()?.with_file_name("../pyrosome"), ClusterKey::generate()?);
        let (mut runners, mut addresses) = (Vec::new(), Vec::new());
        let (model, layout) = (subject.model.clone(), plan.layout.clone());
        let config = RankConfig {
            model,
            layout,
            kv_type: plan.kv_type,
            capacity: plan.capacity(),
            overlaps_sums: plan.overlaps_sums,
        };
        for rank in 0..plan.ranks.len() {
            let child =
                Command::new(&binary).arg("internal-runner").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
            let mut runner = Runner(child.map_err(|error| format!("{}: {error}; build it first", binary.display()))?);
            runner.send(&runner::Setup {
                rank,
                config: config.clone(),
                path: subject.path.to_owned(),
                quantize: subject.quantize.map(str::to_owned),
                threads: setup.threads,
                gpu: None,
                draft: None,
                sees_images: false,
                key: key.clone(),
                listen: Ipv4Addr::LOCALHOST.into(),
            })?;
            runner.send(&ToRunner::Listen(Vec::new()))?;
            let FromRunner::Listening { port, .. } = runner.receive()? else { return Err("no port was given".into()) };
            addresses.push(SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
            runners.push(runner);
        }
        let names = plan.ranks.iter().map(|rank| rank.name.clone()).collect();
        let join = Join {
            addresses,
            interfaces: Vec::new(),
            names,
            neighbours: None,
            no_rdma: None,
            epoch: 1,
            transport: Some(setup.transport),
        };
        for runner in &mut runners {
            runner.send(&ToRunner::Join(Box::new(join.clone())))?;
        }
        runners.iter_mut().try_for_each(|runner| runner.receive().map(drop))?;
        Ok(Self { runners, requests: 0 })
    }

    /// Runs the requests together, and gives the seconds until each token.
    pub fn generate(&mut self, requests: Vec<Request>) -> Result<Vec<f64>> {
        let (leader, start, mut open, mut times) = (&mut self.runners[0], Instant::now(), requests.len(), Vec::new());
        for request in requests {
            self.requests += 1;
            leader.send(&ToRunner::Submit(self.requests, Task::Generate(request).pack()))?;
        }
        while open > 0 {
            let FromRunner::Events(events) = leader.receive()? else { continue };
            for (_, event) in events {
                open -= usize::from(event?.is_last());
                times.push(start.elapsed().as_secs_f64());
            }
        }
        Ok(times)
    }

    /// Each runner's peak resident memory, which only Linux reports this way.
    pub fn peak_bytes(&self) -> Result<Vec<u64>> {
        let peak = |runner: &Runner| {
            let status = std::fs::read_to_string(format!("/proc/{}/status", runner.0.id()))?;
            let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
            Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
        };
        self.runners.iter().map(peak).collect()
    }
}
