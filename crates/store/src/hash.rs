use ring::digest::{self, Context};

/// What the hub lists for a file, in lower-case hexadecimal.
#[derive(Clone)]
pub(crate) enum FileHash {
    /// Of a large file's bytes.
    Sha256(String),
    /// Git's object id of a small file.
    GitBlob(String),
}

impl FileHash {
    pub(crate) fn hex(&self) -> &str {
        let (Self::Sha256(hex) | Self::GitBlob(hex)) = self;
        hex
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        match self {
            Self::Sha256(hex) => is_hex(hex, 64),
            Self::GitBlob(hex) => is_hex(hex, 40),
        }
    }

    /// The state before the first byte of a file of `size` bytes.
    pub(crate) fn start(&self, size: u64) -> Context {
        match self {
            Self::Sha256(_) => Context::new(&digest::SHA256),
            Self::GitBlob(_) => {
                let mut context = Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
                context.update(format!("blob {size}\0").as_bytes());
                context
            }
        }
    }

    pub(crate) fn matches(&self, context: Context) -> bool {
        context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>() == self.hex()
    }
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
