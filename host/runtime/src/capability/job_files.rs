//! The `job-files` import. A read beyond the grant fails the whole call, so that it is always reported.

use std::sync::Arc;

use super::Call;
use crate::backend::JobFiles;
use crate::bindings::wit::job_files::Host;
use crate::bindings::wit::types::Error;
use crate::error::{ErrorKind, Failure};
use crate::grants::ReadPermit;

/// A read costs a round trip, so each counts as at least this many bytes.
const LEAST_CHARGE: u64 = 1 << 10;

/// What one call may read.
pub(crate) struct Reading {
    permit: Arc<ReadPermit>,
    files: Option<Arc<dyn JobFiles>>,
    spent: u64,
}

impl Reading {
    pub(crate) fn new(permit: &Arc<ReadPermit>, files: Option<&Arc<dyn JobFiles>>) -> Self {
        Self {
            permit: Arc::clone(permit),
            files: files.cloned(),
            spent: 0,
        }
    }
}

impl Host for Call {
    async fn read(
        &mut self,
        node: Option<String>,
        path: String,
        offset: u64,
        length: u32,
    ) -> wasmtime::Result<Result<Vec<u8>, Error>> {
        let reading = self
            .reading
            .as_mut()
            .ok_or_else(|| ErrorKind::Denied.because("this call may read no file"))?;
        let path = path.parse().map_err(refused)?;
        let node = node.map(|id| id.parse()).transpose().map_err(refused)?;
        reading.spent += LEAST_CHARGE.max(length.into());
        reading.permit.check(&path, reading.spent)?;

        let found = match &reading.files {
            Some(files) => {
                files
                    .read(
                        node.as_ref(),
                        &path,
                        offset..offset.saturating_add(length.into()),
                    )
                    .await
            }
            None => Ok(None),
        };
        let missing = || ErrorKind::NotFound.because(format!("there is no file {path}"));
        Ok(found
            .and_then(|bytes| bytes.ok_or_else(missing))
            .map_err(Error::from))
    }
}

fn refused(fault: impl std::fmt::Display) -> Failure {
    ErrorKind::Denied.because(format!("its read was refused: {fault}"))
}
