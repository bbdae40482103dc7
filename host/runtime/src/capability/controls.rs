//! The `controls` import. It only gathers what the policy asks for, which then goes with its decision.

use std::num::NonZeroU64;
use std::sync::Arc;

use nodeferry_base::text::printable_within;

use super::Call;
use crate::bindings::wit::controls::{self as wit, Host};
use crate::error::{ErrorKind, Failure};
use crate::policy::vocabulary::{Caps, Controls, Skipped};

const MOST_SKIPPED: usize = 1000;
const MOST_PINS: usize = 1000;
const MOST_REMEMBERED_BYTES: usize = 64 << 10;

pub(crate) struct Controlling {
    pub(crate) remembered: Arc<[u8]>,
    pub(crate) asked: Controls,
}

impl Call {
    fn controlling(&mut self) -> Result<&mut Controlling, Failure> {
        self.controlling
            .as_mut()
            .ok_or_else(|| ErrorKind::Denied.because("only `decide` may use `controls`"))
    }
}

fn check_limit(count: usize, most: usize, what: &str) -> Result<(), Failure> {
    if count > most {
        return Err(ErrorKind::OverLimit.because(format!("went over the limit of {most} {what}")));
    }
    Ok(())
}

impl Host for Call {
    fn skip(&mut self, paths: Vec<wit::Skipped>) -> wasmtime::Result<()> {
        check_limit(paths.len(), MOST_SKIPPED, "skipped paths")?;
        let check = |skipped: wit::Skipped| {
            let path = skipped.path.parse().map_err(|fault| {
                ErrorKind::BadReply.because(format!("its skip was refused: {fault}"))
            })?;
            Ok(Skipped {
                path,
                reason: printable_within(&skipped.reason, 200),
            })
        };
        self.controlling()?.asked.skipped = Some(
            paths
                .into_iter()
                .map(check)
                .collect::<Result<_, Failure>>()?,
        );
        Ok(())
    }

    fn cap(&mut self, caps: wit::Caps) -> wasmtime::Result<()> {
        let bytes_per_second = caps
            .bytes_per_second
            .map(|rate| NonZeroU64::new(rate).unwrap_or(NonZeroU64::MIN));
        self.controlling()?.asked.caps = Some(Caps {
            largest_file: caps.largest_file,
            bytes_per_second,
        });
        Ok(())
    }

    fn pin(&mut self, globs: Vec<String>) -> wasmtime::Result<()> {
        check_limit(globs.len(), MOST_PINS, "pins")?;
        self.controlling()?.asked.pins = Some(globs);
        Ok(())
    }

    fn recall(&mut self) -> wasmtime::Result<Vec<u8>> {
        let Controlling { remembered, asked } = self.controlling()?;
        Ok(asked.remembered.as_deref().unwrap_or(remembered).to_vec())
    }

    fn remember(&mut self, value: Vec<u8>) -> wasmtime::Result<()> {
        check_limit(value.len(), MOST_REMEMBERED_BYTES, "remembered bytes")?;
        self.controlling()?.asked.remembered = Some(value);
        Ok(())
    }
}
