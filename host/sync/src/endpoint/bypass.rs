//! How a store moves a file without the host carrying it: by requests that the host signs and a node makes, or by a
//! copy of its own.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Digest, Header, Order, Outcome, RelativePath, Result, Target, Timestamp};

/// A store's server.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoreAddress {
    /// What its URLs start with, as in `https://host:port/`.
    pub origin: String,
    /// The only certificates to trust, in PEM. None trusts the public ones.
    pub certificates: Option<Vec<u8>>,
}

/// It holds no key, and the store honours it only for what it says.
#[derive(Clone, Serialize, Deserialize)]
pub struct SignedRequest {
    pub url: String,
    /// It must be made with just these.
    pub headers: Vec<(String, String)>,
}

/// The right to read one version of one object.
pub struct Download {
    pub header: Header,
    pub request: SignedRequest,
}

/// A listed object, as another endpoint on the same server can name it.
pub struct StoredObject {
    pub server: String,
    pub bucket: String,
    pub key: String,
    pub size: u64,
    pub tag: String,
    /// Its mode and time, if it is to be copied in parts. A copy in one request brings them along.
    pub metadata: Option<(Option<u32>, Option<Timestamp>)>,
}

/// An error of the kind `Unreachable` means that the host must carry the file after all. `single` is as for
/// [`Endpoint::read`](super::Endpoint::read).
pub trait Bypass {
    /// The inner error is the outcome for an object that is no longer as it was listed.
    fn sign_download(&mut self, single: bool, order: &Order) -> Result<Result<Download, Outcome>>;

    /// Writes a file whose parts `uploader` sends. It gets its name only once that has vouched for all of them.
    fn upload_from(&mut self, target: &Target, uploader: &mut dyn Uploader) -> Result<Outcome>;

    /// None unless a file was listed at `path`.
    fn source_of_copy(&mut self, single: bool, path: &RelativePath)
    -> Result<Option<StoredObject>>;

    /// Has the store copy `object`, with its mode and time.
    fn copy_from(&mut self, target: &Target, object: &StoredObject) -> Result<Outcome>;
}

/// A file on a node. Each inner error is the outcome with which it is abandoned.
pub trait Uploader {
    fn open(&mut self) -> Result<Result<Header, Outcome>>;

    /// Sends every part. They are all of one version of the file if this succeeds.
    fn send(&mut self, upload: &dyn PartUpload) -> Result<Result<(), Outcome>>;
}

/// An upload in parts that has begun.
pub trait PartUpload: Sync {
    fn parts(&self) -> &[Range<u64>];

    /// Returns the request for just these bytes as this part. None if the store has them from an earlier attempt.
    fn sign(&self, index: usize, md5: Digest) -> Result<Option<SignedRequest>>;

    /// Notes the store's answer to that request.
    fn sent(&self, index: usize, md5: Digest, tag: String);
}
