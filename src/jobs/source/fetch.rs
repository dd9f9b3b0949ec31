//! One lane's means to advance any part.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::list::{self, ListSource};
use super::part::{MOST_PARTS, Offsets, Page, Part};
use super::scan::{Overrun, ScanSettings, Scanner};
use crate::backup::Reader;
use crate::disk::DiskFile;
use crate::jobs::host::{LARGE_VALUE, PartSizes};
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::paced::{Pace, PacedConnection};
use crate::jobs::round::{Item, Round};

/// A file that a job takes its keys from.
#[derive(Clone)]
pub enum Input {
    List(Arc<dyn DiskFile>),
    Backup(Arc<Reader>),
}

impl Input {
    /// One that must be taken `in_order` stays whole.
    pub fn cut(&self, in_order: bool, sizes: PartSizes) -> Result<Vec<Part>, Failure> {
        let parts =
            |bytes: u64| if in_order { 1 } else { (bytes / sizes.file_bytes).clamp(1, MOST_PARTS) };
        match self {
            Self::List(file) => list::cut(file, parts).map_err(list::unreadable),
            Self::Backup(reader) => {
                let stretches = reader.cut(parts(reader.length()) as usize).into_iter();
                Ok(stretches.map(|stretch| Part::Backup(stretch.into())).collect())
            }
        }
    }
}

pub struct Fetcher {
    scanner: Scanner,
    list: Option<ListSource>,
    backup: Option<Arc<Reader>>,
}

impl Fetcher {
    /// `size` is the number of keys on the server.
    pub fn new(settings: Arc<ScanSettings>, size: u64, input: Option<&Input>) -> Self {
        let mut fetcher = Self { scanner: Scanner::new(settings, size), list: None, backup: None };
        match input.cloned() {
            Some(Input::List(file)) => fetcher.list = Some(ListSource::new(file)),
            Some(Input::Backup(reader)) => fetcher.backup = Some(reader),
            None => {}
        }
        fetcher
    }

    /// Takes one step, of at most one slice, and moves `part` past the keys that it gives.
    /// `wanted` is how many keys the operation could take at once.
    pub async fn fetch(
        &mut self,
        part: &mut Part,
        connection: &mut PacedConnection,
        wanted: usize,
        round: &mut Round,
    ) -> Result<Vec<Item>, Interrupt> {
        let page = match part {
            Part::Opaque { cursor, partition } => {
                self.scanner.opaque(cursor, *partition, connection).await?
            }
            Part::Range(range) => {
                let page = self.scanner.range(range, Overrun::KeptIfUnsure, connection).await?;
                round.overlaps |= page.is_last;
                page
            }
            Part::Window(window) => {
                self.scanner.range(window, Overrun::Dropped, connection).await?
            }
            Part::Head { cursor, partition, left } => {
                let mut page = self.scanner.opaque(cursor, Some(*partition), connection).await?;
                page.items.truncate(*left as usize);
                *left -= page.items.len() as u64;
                page.is_last |= *left == 0;
                page
            }
            Part::Draws { left } => self.scanner.draw(left, connection).await?,
            Part::List(offsets) => {
                let list = self.list.as_mut().ok_or(Failure::Bug)?;
                list.read(offsets, wanted).map_err(list::unreadable)?
            }
            Part::Backup(offsets) => {
                read_backup(self.backup.as_ref().ok_or(Failure::Bug)?, offsets, &connection.pace)
                    .await?
            }
            Part::Ended => return Ok(Vec::new()),
        };
        round.tally.returned += page.items.len() as u64;
        round.tally.examined += page.examined as u64;
        connection.budget.counters().scanned.fetch_add(page.examined as u64, Relaxed);
        if page.is_last {
            *part = Part::Ended;
        }
        Ok(page.items)
    }
}

async fn read_backup(
    reader: &Reader,
    offsets: &mut Offsets,
    pace: &Pace,
) -> Result<Page, Interrupt> {
    if offsets.next >= offsets.end {
        return Ok(Page::of(Vec::<Item>::new(), true));
    }
    let is_large = reader.size_at(offsets.next) > LARGE_VALUE;
    let permit = if is_large { Some(pace.await_large_value().await?) } else { None };
    let entries = reader.read(&mut offsets.next);
    let entries = entries.map_err(|error| Failure::disk("read the backup", error))?;
    let mut page = Page::of(entries, offsets.next >= offsets.end);
    // Such an item fills a batch, so its lane asks for no other permit while it has this one.
    for item in page.items.iter_mut().filter(|item| item.bytes() as u64 > LARGE_VALUE) {
        item.permit.clone_from(&permit);
    }
    Ok(page)
}
