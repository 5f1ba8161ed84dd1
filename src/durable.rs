//! Replaces a file so that a crash leaves either the old one or the new one, whole.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

/// Makes the directory if it is missing. `mode` is the file's Unix permissions.
pub(crate) fn replace(file: &Path, mode: u32, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let dir = file.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(dir)?;
    let mut drafts = tempfile::Builder::new();
    #[cfg(unix)]
    drafts.permissions(std::os::unix::fs::PermissionsExt::from_mode(mode));
    let mut draft = drafts.tempfile_in(dir)?;
    write(draft.as_file_mut())?;
    draft.as_file().sync_all()?;
    draft.persist(file)?;
    File::open(dir)?.sync_all()
}
