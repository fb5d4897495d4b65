use crate::args::KeyArgs;
use crate::environment;
use anyhow::Result;

pub fn main(args: KeyArgs) -> Result<()> {
    let Some(text) = args.set else { return super::print(environment::cluster_key()?.to_hex()) };
    pyrosome_cluster::store_key(&environment::home()?, &text.parse()?)?;
    super::note("The key is stored. A running node uses it once it is restarted.");
    if environment::key_from_variable()?.is_some() {
        super::note(format!("warning: {} is set, and overrides the stored key", environment::CLUSTER_KEY));
    }
    Ok(())
}
