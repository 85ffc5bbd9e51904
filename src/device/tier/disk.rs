//! The tier's file, and who has which part of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::{Medium, Space};
use crate::device::Backend;
use crate::{Error, ErrorKind, Result, lock};

/// Stretches start at whole file-system blocks, so that no two threads write the same one.
const BLOCK: u64 = 4096;

pub(super) struct Disk {
    chosen_directory: Option<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    file: Option<Arc<(File, PathBuf)>>,
    /// The end of each stretch in use, by its start.
    taken: BTreeMap<u64, u64>,
}

impl State {
    fn end(&self) -> u64 {
        self.taken.last_key_value().map_or(0, |(_, &end)| end)
    }
}

fn failure(directory: &Path, error: &io::Error) -> Error {
    let message = format!(
        "cannot offload to {}: {error}; free some space, or choose another directory",
        directory.display()
    );
    Error::new(ErrorKind::Io, message)
}

impl Disk {
    pub fn new(chosen_directory: Option<PathBuf>) -> Arc<Self> {
        Arc::new(Self { chosen_directory, state: Mutex::default() })
    }

    fn stretch(self: &Arc<Self>, bytes: u64) -> Result<Stretch> {
        let mut state = lock(&self.state);
        let file = match &state.file {
            Some(file) => file.clone(),
            None => state.file.insert(Arc::new(self.create_file()?)).clone(),
        };
        let size = bytes.max(1).next_multiple_of(BLOCK);
        let mut start = 0;
        for (&next, &end) in &state.taken {
            if next - start >= size {
                break;
            }
            start = end;
        }
        if let Err(error) = allocate_blocks(&file.0, start, size) {
            // A full disk may have given a part, and saving the model will need that space.
            _ = file.0.set_len(state.end());
            return Err(failure(&file.1, &error));
        }
        state.taken.insert(start, start + size);
        Ok(Stretch { disk: self.clone(), file, start })
    }

    fn create_file(&self) -> Result<(File, PathBuf)> {
        let create = |directory: PathBuf| match tempfile::tempfile_in(&directory) {
            Ok(file) => Ok((file, directory)),
            Err(error) => Err(failure(&directory, &error)),
        };
        if let Some(directory) = &self.chosen_directory {
            return create(directory.clone());
        }
        let home_cache = std::env::home_dir().map(|home| home.join(".cache"));
        let usual = [Some(std::env::temp_dir()), Some("/var/tmp".into()), home_cache];
        let mut on_disk = usual.into_iter().flatten().filter(|directory| !is_in_memory(directory));
        on_disk.find_map(|directory| create(directory).ok()).ok_or_else(|| {
            Error::new(
                ErrorKind::Io,
                "no temporary directory is writable and on a disk; choose one to offload to",
            )
        })
    }
}

impl Medium for Arc<Disk> {
    fn reserve(&self, bytes: u64, _: &dyn Backend) -> Result<Box<dyn Space>> {
        Ok(Box::new(self.stretch(bytes)?))
    }
}

/// Offloading to a file system in RAM would save nothing.
#[cfg(target_os = "linux")]
fn is_in_memory(directory: &Path) -> bool {
    const TMPFS_AND_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    rustix::fs::statfs(directory)
        .is_ok_and(|stats| TMPFS_AND_RAMFS.contains(&(stats.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn is_in_memory(_: &Path) -> bool {
    false
}

fn allocate_blocks(file: &File, start: u64, size: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), start, size) {
        Err(rustix::io::Errno::OPNOTSUPP) => {}
        result => return Ok(result?),
    }
    // A file with holes could still run out of space, so the blocks are written.
    let zeros = vec![0; size.min(1 << 20) as usize];
    (0..size).step_by(zeros.len()).try_for_each(|done| {
        write_at(file, start + done, &zeros[..zeros.len().min((size - done) as usize)])
    })
}

struct Stretch {
    disk: Arc<Disk>,
    file: Arc<(File, PathBuf)>,
    start: u64,
}

impl Space for Stretch {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        read_at(&self.file.0, self.start + offset, bytes)
            .map_err(|error| failure(&self.file.1, &error))
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        write_at(&self.file.0, self.start + offset, bytes)
            .map_err(|error| failure(&self.file.1, &error))
    }
}

impl Drop for Stretch {
    fn drop(&mut self) {
        let mut state = lock(&self.disk.state);
        state.taken.remove(&self.start);
        let end = state.end();
        if end <= self.start {
            // Failing to shrink the file loses nothing.
            _ = self.file.0.set_len(end);
        }
    }
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(unix)]
fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

/// Elsewhere a file has one position, so threads take turns.
#[cfg(not(unix))]
fn at_offset(
    mut file: &File,
    offset: u64,
    action: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset)).and_then(|_| action(file))
}

#[cfg(not(unix))]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    at_offset(file, offset, |mut file| io::Read::read_exact(&mut file, bytes))
}

#[cfg(not(unix))]
fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    at_offset(file, offset, |mut file| io::Write::write_all(&mut file, bytes))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn the_default_file_has_no_name_and_is_not_in_memory() {
        assert!(is_in_memory(Path::new("/dev/shm")));
        let stretch = Disk::new(None).stretch(10_000).unwrap();
        let metadata = stretch.file.0.metadata().unwrap();
        assert!(!is_in_memory(&stretch.file.1));
        assert_eq!(metadata.nlink(), 0);
        assert!(metadata.blocks() * 512 >= 10_000, "the space is really reserved");
    }

    #[test]
    fn freed_space_is_reused_and_given_back() {
        let disk = Disk::new(None);
        let [a, b] = [5000, 1].map(|bytes| disk.stretch(bytes).unwrap());
        let file = a.file.clone();
        drop(a);
        let [c, d] = [4096, 4097].map(|bytes| disk.stretch(bytes).unwrap());
        assert_eq!([c.start, b.start, d.start], [0, 2 * BLOCK, 3 * BLOCK]);
        drop((b, d));
        assert_eq!(file.0.metadata().unwrap().len(), BLOCK);
    }
}
