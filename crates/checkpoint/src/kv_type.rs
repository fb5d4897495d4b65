//! How the KV cache holds keys and values.

use crate::DataType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KvType {
    #[default]
    F16,
    F32,
    Q8_0,
}

impl KvType {
    pub fn data_type(self) -> DataType {
        match self {
            Self::F16 => DataType::F16,
            Self::F32 => DataType::F32,
            Self::Q8_0 => DataType::Q8_0,
        }
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.data_type().to_string().to_lowercase())
    }
}

impl FromStr for KvType {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |kv_type: &Self| kv_type.to_string().eq_ignore_ascii_case(text.trim());
        [Self::F16, Self::F32, Self::Q8_0].into_iter().find(named).ok_or("choose f16, f32 or q8_0")
    }
}
