//! Compiled kernels on disk, shared by processes.
//!
//! An entry is its whole key, the image, and a checksum. It is written under another name and then
//! renamed, and one that is torn or belongs to another key is a miss. No failure here is an error.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Beyond this many entries, about 100 MiB, the older half goes.
const MAX_ENTRIES: usize = 2048;
const EXTENSION: &str = "kernel";

fn checksum(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

fn path(directory: &Path, key: &str) -> PathBuf {
    directory.join(format!("{:016x}.{EXTENSION}", checksum(key.as_bytes())))
}

pub(super) fn get(directory: &Path, key: &str) -> Option<Vec<u8>> {
    let entry = fs::read(path(directory, key)).ok()?;
    let (body, sum) = entry.split_last_chunk()?;
    let image = body.strip_prefix(key.as_bytes())?.strip_prefix(b"\0")?;
    (u64::from_le_bytes(*sum) == checksum(body)).then(|| image.to_vec())
}

pub(super) fn put(directory: &Path, key: &str, image: &[u8]) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let mut entry = [key.as_bytes(), b"\0", image].concat();
    entry.extend(checksum(&entry).to_le_bytes());
    let mut draft =
        tempfile::Builder::new().suffix(&format!(".{EXTENSION}")).tempfile_in(directory)?;
    draft.write_all(&entry)?;
    draft.persist(path(directory, key)).map(drop).map_err(|error| error.error)
}

pub(super) fn prune(directory: &Path) -> io::Result<()> {
    let mut entries: Vec<PathBuf> =
        fs::read_dir(directory)?.flatten().map(|entry| entry.path()).collect();
    entries.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
    if entries.len() > MAX_ENTRIES {
        entries.sort_by_cached_key(|path| path.metadata().and_then(|about| about.modified()).ok());
        entries[..entries.len() - MAX_ENTRIES / 2]
            .iter()
            .for_each(|path| _ = fs::remove_file(path));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_bounds_the_entries_and_touches_nothing_else() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("notes.txt"), "").unwrap();
        (0..=MAX_ENTRIES)
            .for_each(|key| put(directory.path(), &key.to_string(), b"image").unwrap());
        prune(directory.path()).unwrap();
        assert_eq!(fs::read_dir(&directory).unwrap().count(), MAX_ENTRIES / 2 + 1);
        assert!(directory.path().join("notes.txt").exists());
    }
}
