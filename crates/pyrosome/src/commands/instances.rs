use crate::args::{LoadArgs, UnloadArgs};
use anyhow::Result;
use pyrosome_api::LoadRequest;
use pyrosome_store::ModelName;
use serde_json::{Value, json};

pub async fn load(args: LoadArgs) -> Result<()> {
    let model = ModelName::from_command_line(&args.model)?;
    let mut request = LoadRequest::default();
    (request.model, request.options, request.aliases) = (model.to_string(), args.placement.options(), args.alias);
    let instance = args.node.client()?.load(&request).await?;
    super::print(if args.json { serde_json::to_string_pretty(&instance)? } else { super::status::describe(&instance) })
}

pub async fn unload(args: UnloadArgs) -> Result<()> {
    // An alias, or a path that has since been deleted, is no model name but still names an instance.
    let model = ModelName::from_command_line(&args.model).map_or(args.model, |model| model.to_string());
    args.node.client()?.post::<Value>("v1/cluster/unload", &json!({"model": model})).await?;
    super::print(format!("{model} is unloaded"))
}
