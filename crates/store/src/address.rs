//! Web addresses of models, as people paste them.

use percent_encoding::percent_decode_str;

use crate::name::AUTO;
use crate::variant;

const HUB_HOSTS: [&str; 2] = ["hf.co", "huggingface.co"];
const OLLAMA_HOSTS: [&str; 2] = ["ollama.com", "registry.ollama.ai"];
/// What the hub has at the place of an owner's name.
const OTHER_PAGES: [&str; 6] = ["datasets", "spaces", "collections", "papers", "docs", "blog"];

/// The name that an address stands for, not yet checked. `None` if the text is no address.
pub(crate) fn name_in(text: &str) -> Option<Result<String, &'static str>> {
    let (scheme, rest) = text.split_once("://").map_or((None, text), |(scheme, rest)| (Some(scheme), rest));
    if scheme.is_some_and(|scheme| scheme.eq_ignore_ascii_case("hf")) {
        return Some(on_hub(rest));
    }
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let host = host.to_ascii_lowercase();
    match host.strip_prefix("www.").unwrap_or(&host) {
        host if HUB_HOSTS.contains(&host) => Some(on_hub(path)),
        host if OLLAMA_HOSTS.contains(&host) => {
            let path = path.split(['?', '#']).next().unwrap_or_default().trim_end_matches('/');
            Some(Ok(path.strip_prefix("library/").unwrap_or(path).to_owned()))
        }
        _ => scheme.map(|_| Err("only addresses on huggingface.co are understood")),
    }
}

fn on_hub(path: &str) -> Result<String, &'static str> {
    let path = path.split('#').next().unwrap_or_default();
    let (path, query) = path.split_once('?').unwrap_or((path, ""));
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let parts: Vec<String> = path.split('/').filter(|part| !part.is_empty()).map(decode).collect();
    let [owner, repo, rest @ ..] = &parts[..] else { return Err("the address names no repository") };
    if OTHER_PAGES.contains(&owner.as_str()) {
        return Err("the address is not that of a model");
    }
    let (repo, given) = repo.split_once(':').map_or((repo.as_str(), None), |(repo, tag)| (repo, Some(tag)));
    let inside = match rest {
        [view, revision, inside @ ..] if ["tree", "blob", "resolve", "raw"].contains(&view.as_str()) => {
            if revision != "main" {
                return Err("only a repository's main branch can be named");
            }
            inside
        }
        rest => rest,
    };
    // The hub's own list of quantizations links to this.
    let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info=")).map(decode);
    let tag = given.filter(|tag| !tag.eq_ignore_ascii_case("latest")).map(str::to_owned);
    let tag = tag.or_else(|| variant::tag_of_path(repo, &shown.unwrap_or_else(|| inside.join("/"))));
    Ok(format!("{owner}/{repo}:{}", tag.as_deref().unwrap_or(AUTO)))
}
