//! What can go wrong with a bucket, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};

use nodeferry_sync::Summary;

use super::BucketUrl;
use super::url::Service;
use crate::{Cause, ErrorKind};

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

/// Text in these that came from a server has had its control characters escaped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not supported: the schemes that work are s3:// and gs://")]
    Scheme(String),
    #[error("{url:?} is not a bucket's address: {reason}")]
    Url { url: String, reason: &'static str },
    #[error("a bucket's address cannot hold credentials: put them in the environment or a profile")]
    CredentialsInUrl,
    #[error("a bucket cannot hold the name {name:?}: {reason}")]
    Name { name: String, reason: String },
    #[error("cannot use {url}: {cause}")]
    Settings { url: BucketUrl, cause: String },
    #[error("no credentials for {url}: {cause}; {}", where_credentials_come_from(url))]
    NoCredentials { url: BucketUrl, cause: String },
    #[error("the credentials for {url} were refused: {cause}; {}", where_credentials_come_from(url))]
    BadCredentials { url: BucketUrl, cause: String },
    #[error(
        "access to {url} is denied: {cause}; the credentials need the right to list the bucket, and \
         to read, write or delete its objects"
    )]
    Denied { url: BucketUrl, cause: String },
    #[error("the bucket of {0} does not exist: check its name and the endpoint, or create it")]
    NoBucket(BucketUrl),
    #[error("{0} names a folder: add the file's name to it")]
    NotAnObject(BucketUrl),
    #[error("{url} is in the region {region}: set AWS_REGION to it")]
    WrongRegion { url: BucketUrl, region: String },
    #[error("cannot reach {url}: {cause}; check the network and the endpoint")]
    Unreachable { url: BucketUrl, cause: String },
    #[error("a request to {url} failed: {cause}")]
    Request { url: BucketUrl, cause: String },
    #[error("cannot {action} {path:?}: {cause}")]
    Disk { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{0:?} was written by a newer nodeferry: upgrade, or delete that file")]
    NewerRecord(PathBuf),
    #[error("{0} holds links or folders that a newer nodeferry wrote: upgrade")]
    NewerLayout(BucketUrl),
    #[error("cancelled")]
    Cancelled,
    #[error(transparent)]
    Sync(#[from] nodeferry_sync::Error),
}

impl Error {
    pub fn is_cancelled(&self) -> bool {
        match self {
            Self::Sync(error) => error.is_cancelled(),
            other => matches!(other, Self::Cancelled),
        }
    }

    /// What an incomplete pass did copy.
    pub fn partial(&self) -> Option<&Summary> {
        if let Self::Sync(error) = self { error.partial() } else { None }
    }

    /// For `map_err`.
    pub(super) fn disk(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Disk { action, path: path.to_owned(), cause }
    }
}

impl Cause for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Scheme(_) | Self::Url { .. } | Self::CredentialsInUrl => ErrorKind::Usage,
            Self::NotAnObject(_) | Self::Settings { .. } => ErrorKind::Usage,
            Self::NoCredentials { .. } | Self::BadCredentials { .. } | Self::Denied { .. } => {
                ErrorKind::Denied
            }
            Self::NoBucket(_) => ErrorKind::NotFound,
            Self::Unreachable { .. } => ErrorKind::Unavailable,
            Self::Sync(error) => Cause::kind(error),
            _ => ErrorKind::Failure,
        }
    }

    fn quota(&self) -> Option<&str> {
        if let Self::Sync(error) = self { error.quota() } else { None }
    }
}

fn where_credentials_come_from(url: &BucketUrl) -> &'static str {
    match url.service {
        Service::S3 => "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile in AWS_PROFILE",
        Service::Gcs => "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
    }
}
