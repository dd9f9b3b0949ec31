//! Pages from SCAN and RANDOMKEY.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use redis::Value;

use super::layout::Layout;
use super::part::{Page, Positions};
use crate::control::{Hold, Sizer};
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::paced::{PacedConnection, Slice};
use crate::keys::{Key, KeyType};
use crate::upstream::Fault;

const LARGEST_COUNT: usize = 20_000;
/// Below this a SCAN costs no less, because its fixed cost dominates.
const SMALLEST_COUNT: usize = 4;

/// What all scans of one sweep share.
#[derive(Debug, Default)]
pub struct ScanSettings {
    /// The server may leave other keys out of a page, because they would be filtered anyway.
    pub pattern: Option<Vec<u8>>,
    pub key_type: Option<KeyType>,
    /// A cursor has gone where the layout does not allow, so no more ranges are cut.
    pub is_layout_void: AtomicBool,
}

/// What becomes of the keys that a range's last page has from beyond its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Overrun {
    Dropped,
    /// Dropped only where they are proved to be another range's.
    KeptIfUnsure,
}

pub(super) struct Scanner {
    settings: Arc<ScanSettings>,
    size: u64,
    sizer: Sizer,
    slice: Slice,
}

/// One SCAN. With no count it is a probe, which asks only where the next bucket begins.
#[derive(Clone, Copy)]
struct Call<'a> {
    cursor: &'a str,
    count: Option<usize>,
}

struct Scanned {
    cursor: String,
    keys: Vec<Key>,
}

impl Scanner {
    pub(super) fn new(settings: Arc<ScanSettings>, size: u64) -> Self {
        Self { settings, size, sizer: Sizer::up_to(LARGEST_COUNT), slice: Slice::default() }
    }

    pub(super) async fn opaque(
        &mut self,
        cursor: &mut String,
        partition: Option<usize>,
        connection: &mut PacedConnection,
    ) -> Result<Page, Interrupt> {
        let count = connection.fit(&self.sizer).max(SMALLEST_COUNT);
        let call = Call { cursor, count: Some(count) };
        let scanned = self.scan(&[call], partition, connection).await?.remove(0);
        *cursor = scanned.cursor;
        Ok(Page { examined: count, ..Page::of(scanned.keys, cursor == "0") })
    }

    /// The last page of a range runs on into the next range. A page of the same COUNT from that
    /// range's start reaches at least as far, so taking its keys away leaves this range's.
    pub(super) async fn range(
        &mut self,
        range: &mut Positions,
        overrun: Overrun,
        connection: &mut PacedConnection,
    ) -> Result<Page, Interrupt> {
        let Positions { layout, next, last, .. } = *range;
        let boundary = last.checked_add(1);
        let fit = connection.fit(&self.sizer).max(SMALLEST_COUNT);
        let keys_left = (last - next) as f64 / u64::MAX as f64 * self.size as f64;
        let enough = (keys_left + 2.0 * keys_left.sqrt()) as usize + SMALLEST_COUNT;
        let can_see_end = boundary.is_some() && layout == Layout::Hashed;
        let count = if can_see_end { fit.min(enough) } else { fit };

        let start = layout.cursor(next).to_string();
        let beyond = layout.cursor(boundary.unwrap_or(0)).to_string();
        let theirs = Call { cursor: &beyond, count: Some(count) };
        let probe = Call { cursor: &beyond, count: None };
        let needs_proof = overrun == Overrun::KeptIfUnsure && layout == Layout::Hashed;
        let overrun_calls = if needs_proof { vec![probe, theirs, probe] } else { vec![theirs] };

        let mut calls = vec![Call { cursor: &start, count: Some(count) }];
        // Where the end is in sight, both pages go in one round trip.
        if can_see_end && 2 * enough <= fit {
            calls.extend(&overrun_calls);
        }
        let mut pages = self.scan(&calls, None, connection).await?;
        let ours = pages.remove(0);
        let reached = self.position(layout, &ours.cursor, next)?;
        if reached != 0 && reached <= last {
            range.next = reached;
            return Ok(Page { examined: count, ..Page::of(ours.keys, false) });
        }
        let mut keys = ours.keys;
        if let Some(boundary) = boundary.filter(|_| !keys.is_empty()) {
            if pages.is_empty() {
                pages = self.scan(&overrun_calls, None, connection).await?;
            }
            if !needs_proof || self.is_between_buckets(boundary, &pages)? {
                let theirs: foldhash::HashSet<&Key> =
                    pages.iter().flat_map(|page| &page.keys).collect();
                keys.retain(|key| !theirs.contains(key));
            }
        }
        Ok(Page::of(keys, true))
    }

    /// In a table that has shrunk, one bucket can span `boundary`. A page from there then has keys
    /// of this range too, and the next range may long have ended.
    ///
    /// A cursor is always the start of a bucket, so one that is no rounder than `boundary` shows
    /// that the buckets are small enough. The page's own cursor may be 0, and then the probes on
    /// both sides of it must show that.
    fn is_between_buckets(&self, boundary: u64, pages: &[Scanned]) -> Result<bool, Interrupt> {
        let proves = |page: &Scanned| {
            let position = self.position(Layout::Hashed, &page.cursor, boundary)?;
            Ok::<_, Interrupt>(position.trailing_zeros() <= boundary.trailing_zeros())
        };
        let [before, theirs, after] = pages else { return Err(Failure::Bug.into()) };
        Ok(proves(theirs)? || (proves(before)? && proves(after)?))
    }

    /// Where `cursor` stands, which came of a scan from position `from`. The end is 0.
    fn position(&self, layout: Layout, cursor: &str, from: u64) -> Result<u64, Interrupt> {
        layout.follow(from, cursor).ok_or_else(|| {
            self.settings.is_layout_void.store(true, Relaxed);
            let detail = "the server's cursors cannot be cut into ranges after all".into();
            Interrupt::Rescan(Hold::Topology { detail })
        })
    }

    pub(super) async fn draw(
        &mut self,
        left: &mut u64,
        connection: &mut PacedConnection,
    ) -> Result<Page, Interrupt> {
        let draws = connection.fit(&self.sizer).min(*left as usize);
        self.slice.clear();
        for _ in 0..draws {
            self.slice.push([&b"RANDOMKEY"[..]]);
        }
        let mut keys = Vec::new();
        for reply in connection.read(&self.slice, draws, &mut self.sizer).await? {
            match reply {
                Ok(Value::BulkString(key)) => keys.push(key),
                Ok(_) => {}
                Err(Fault::Forbidden(why) | Fault::UnknownCommand(why)) => {
                    let why = format!("a sample of this server needs RANDOMKEY, or --full: {why}");
                    return Err(Failure::Unsupported(why).into());
                }
                Err(fault) => return Err(fault.into()),
            }
        }
        *left -= draws as u64;
        Ok(Page { examined: draws, ..Page::of(keys, *left == 0) })
    }

    async fn scan(
        &mut self,
        calls: &[Call<'_>],
        partition: Option<usize>,
        connection: &mut PacedConnection,
    ) -> Result<Vec<Scanned>, Interrupt> {
        let counts = calls.iter().filter_map(|call| call.count);
        let largest = counts.clone().max().unwrap_or(0);
        let total = counts.sum();
        connection.pace.gauges.count.store(largest, Relaxed);
        self.slice.clear();
        for call in calls {
            self.pack(*call, partition);
        }
        let replies = connection.read_pages(&self.slice, total, &mut self.sizer).await?;
        let read = |reply: Result<Value, Fault>| {
            Ok(scanned(reply?).ok_or_else(|| Fault::unexpected("SCAN"))?)
        };
        replies.into_iter().map(read).collect()
    }

    fn pack(&mut self, call: Call, partition: Option<usize>) {
        let Some(count) = call.count else {
            return self.slice.push(Layout::probe(call.cursor).map(str::as_bytes));
        };
        let count = count.to_string();
        let partition = partition.map(|index| index.to_string());
        let options = [
            ("MATCH", self.settings.pattern.as_deref()),
            ("COUNT", Some(count.as_bytes())),
            ("TYPE", self.settings.key_type.as_ref().map(|key_type| key_type.name().as_bytes())),
            ("PARTITION", partition.as_deref().map(str::as_bytes)),
        ];
        let options = options.iter().filter_map(|&(name, value)| Some([name.as_bytes(), value?]));
        self.slice.push([b"SCAN", call.cursor.as_bytes()].into_iter().chain(options.flatten()));
    }
}

fn scanned(reply: Value) -> Option<Scanned> {
    let [cursor, keys] = <[Value; 2]>::try_from(reply.into_sequence().ok()?).ok()?;
    let key = |value| if let Value::BulkString(key) = value { Some(key) } else { None };
    let keys = keys.into_sequence().ok()?.into_iter().map(key).collect::<Option<_>>()?;
    Some(Scanned { cursor: redis::from_redis_value(cursor).ok()?, keys })
}
