//! Writing a file so that a failure loses nothing.

use std::fs::File;
use std::path::Path;

use crate::{Error, ErrorKind, Result};

pub(crate) fn unwritable(path: &Path, error: &std::io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot write {}: {error}", path.display()))
}

/// Fills a temporary file beside `path`, and then renames it. A failure leaves `path` as it was.
pub(crate) fn replace_file(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let failed = |error| unwritable(path, &error);
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    // Made this way, it has the permissions of any new file instead of a temporary one's.
    let mut file = tempfile::Builder::new()
        .make_in(folder.unwrap_or(Path::new(".")), |name| File::create_new(name))
        .map_err(failed)?;
    fill(file.as_file_mut())?;
    file.as_file().sync_all().map_err(failed)?;
    file.persist(path).map(drop).map_err(|error| failed(error.error))
}
