//! Why a backup cannot be used.

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("it is not a slacktide backup")]
    Foreign,
    #[error("it has format version {0}, which only a newer slacktide reads")]
    Version(u16),
    #[error("its header is damaged")]
    DamagedHeader,
    #[error(
        "it is damaged at byte {0}: a checksum or length is wrong; --skip-damaged restores the rest"
    )]
    Damaged(u64),
    #[error("it has changed at byte {0} since it was checked")]
    Changed(u64),
    #[error("it belongs to another job")]
    NotOurs,
    #[error(
        "it is shorter than when this job last wrote it, so it lacks keys that were deleted; \
         put the whole file back, or start a new job with a new backup"
    )]
    Shortened,
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
