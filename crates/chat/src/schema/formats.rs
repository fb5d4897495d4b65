//! The values of `format`: JSON Schema's, OpenAPI's and pydantic's. Where validators differ, as on leap seconds, only
//! what all of them take is allowed.

use std::ops::RangeInclusive;

use crate::regular::{Regex, Regular};

const HEX: &str = "[0-9a-fA-F]";
const DAY: &str = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
const YEAR: &str = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]";
const BY_FOUR: &str = "0[48]|[2468][048]|[13579][26]";
const CLOCK: &str = "([01][0-9]|2[0-3]):[0-5][0-9]";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const IN_PATH: &str = "([a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})";

/// None if the format is unknown.
pub(super) fn strings(format: &str) -> Option<Regular> {
    let date = || format!("(({YEAR})-({DAY})|([0-9]{{2}}({BY_FOUR})|({BY_FOUR})00)-02-29)");
    let time = || format!(r"{CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{CLOCK})");
    let ipv4 = || format!(r"{OCTET}(\.{OCTET}){{3}}");
    let email = || format!(r"([a-zA-Z0-9_'+-]+\.)*[a-zA-Z0-9_'+-]*[a-zA-Z0-9_+-]@({LABEL}\.)+[a-zA-Z]{{2,63}}");
    let uuid = |version: &str, variant: &str| {
        format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
    };
    let interfaces =
        || [format!("{}/(3[0-2]|[12]?[0-9])", ipv4()), format!("{}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])", ipv6())];
    let optional = |source: &str| Some(Regex::new(source).repeat(0, Some(1)).into());
    Some(Regular::new(&match format {
        "" | "binary" | "password" | "path" | "file-path" | "directory-path" => return Some(Regular::anything()),
        "date" => date(),
        "time" => time(),
        "date-time" => format!("{}T{}", date(), time()),
        "duration" => {
            let [days, hours] = [["Y", "M", "D"], ["H", "M", "S"]].map(|units| {
                let [large, middle, small] = units.map(|unit| format!("[0-9]{{1,9}}{unit}"));
                format!("({large}({middle})?({small})?|{middle}({small})?|{small})")
            });
            format!("P({days}(T{hours})?|T{hours}|[0-9]{{1,9}}W)")
        }
        "email" | "idn-email" => email(),
        "name-email" => format!("{0}|[a-zA-Z]+( [a-zA-Z]+)* <{0}>", email()),
        "hostname" | "idn-hostname" => {
            return Some(Regular::new(&format!(r"{LABEL}(\.{LABEL})*")).and(&Regular::of_length(1, Some(253))));
        }
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "ipvanyaddress" => format!("{}|{}", ipv4(), ipv6()),
        "ipv4interface" => interfaces()[0].clone(),
        "ipv6interface" => interfaces()[1].clone(),
        "ipvanyinterface" => interfaces().join("|"),
        "uuid" | "guid" => uuid(HEX, HEX),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => uuid(&format[4..], "[89abAB]"),
        "uri" | "url" | "iri" | "multi-host-uri" => uri(&ipv4()),
        "uri-reference" | "iri-reference" => {
            let path = format!("([a-zA-Z0-9._~-]+|/{IN_PATH}+)(/{IN_PATH}*)*");
            return optional(&format!("{}|({path}|/)?{}", uri(&ipv4()), query()));
        }
        "json-pointer" => return Regular::matching("(/([^/~]|~[01])*)*").ok(),
        "base64" | "byte" => {
            return optional("([A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}([A-Za-z0-9+/]{2}|[A-Za-z0-9+/]=|==)");
        }
        "base64url" => return optional("([A-Za-z0-9_-]{4})*[A-Za-z0-9_-]{2}([A-Za-z0-9_-]{2}|[A-Za-z0-9_-]=?|(==)?)"),
        "fraction" => r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?".into(),
        "int32" | "int64" | "uint32" | "uint64" => "-?(0|[1-9][0-9]{0,19})".into(),
        _ => return None,
    }))
}

fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let shortened = (0..=7).map(|before| {
        let head = if before == 0 { ":".to_owned() } else { format!("({group}:){{{before}}}") };
        if before == 7 { head + ":" } else { format!("{head}(:|(:{group}){{1,{}}})", 7 - before) }
    });
    format!("(({group}:){{7}}{group}|{})", shortened.collect::<Vec<_>>().join("|"))
}

fn uri(ipv4: &str) -> String {
    let host = format!(r"([a-zA-Z0-9_-]+\.)*[a-zA-Z_][a-zA-Z0-9_-]*|{ipv4}|\[{}\]", ipv6());
    let port = "[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]";
    let authority = format!("(([a-zA-Z0-9._~!$&'()*+,;=:-]|%{HEX}{{2}})+@)?({host})(:({port}))?");
    let path = format!("(/{IN_PATH}*)*");
    // The schemes of the web need a host.
    let others = "[a-eg-vx-z][a-z0-9+.-]*|file";
    format!("([a-z][a-z0-9+.-]*://{authority}{path}|({others}):(/|///)?{IN_PATH}+{path}){}", query())
}

fn query() -> String {
    format!(r"(\?({IN_PATH}|[/?])*)?(#({IN_PATH}|[/?])*)?")
}

/// None if the format sets no bounds.
pub(super) fn integers(format: &str) -> Option<RangeInclusive<i128>> {
    let bits = format.strip_prefix("uint").or(format.strip_prefix("int"))?;
    let bits = if bits.is_empty() { 64 } else { bits.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))? };
    Some(if format.starts_with('u') { 0..=(1 << bits) - 1 } else { -(1 << (bits - 1))..=(1 << (bits - 1)) - 1 })
}
