//! Pages from SCAN and RANDOMKEY.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

use redis::Value;

use super::{Layout, Page, Prefilter};
use crate::control::Sizer;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::wire::Wire;
use crate::keys::Key;
use crate::upstream::{EMPTY_SCAN, Fault, pack};

const LARGEST_COUNT: usize = 20_000;
/// Below this a SCAN costs no less, because its fixed cost dominates.
const SMALLEST_COUNT: usize = 4;
const MARKED_COUNT: usize = 100;

pub(super) struct Scanner<'a> {
    prefilter: &'a Prefilter,
    size: u64,
    sizer: Sizer,
    packed: Vec<u8>,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(prefilter: &'a Prefilter, size: u64) -> Self {
        Self { prefilter, size, sizer: Sizer::up_to(LARGEST_COUNT), packed: Vec::new() }
    }

    pub(super) fn opaque(
        &mut self,
        cursor: &mut String,
        partition: Option<usize>,
        wire: &mut Wire,
    ) -> Result<Page, Interrupt> {
        let count = wire.fit(&self.sizer).max(SMALLEST_COUNT);
        let (next, keys) = self.scan(&[cursor], count, partition, wire)?.remove(0);
        *cursor = next;
        Ok((keys, count, cursor == "0"))
    }

    /// The last page of a range runs on into the next range. A page of the same COUNT from that
    /// range's start reaches at least as far, so taking its keys away leaves exactly this range's.
    pub(super) fn range(
        &mut self,
        layout: Layout,
        next: &mut u64,
        last: u64,
        wire: &mut Wire,
    ) -> Result<Page, Interrupt> {
        let fit = wire.fit(&self.sizer).max(SMALLEST_COUNT);
        let keys_left = (last - *next) as f64 / u64::MAX as f64 * self.size as f64;
        let enough = (keys_left + 2.0 * keys_left.sqrt()) as usize + SMALLEST_COUNT;
        let start = layout.cursor(*next).to_string();
        let beyond = last.checked_add(1).map(|position| layout.cursor(position).to_string());
        // Where the end is in sight, both pages go in one round trip.
        let (cursors, count) = match &beyond {
            Some(beyond) if layout == Layout::Hashed && 2 * enough <= fit => {
                (vec![&start, beyond], enough)
            }
            Some(_) if layout == Layout::Hashed => (vec![&start], fit.min(enough)),
            _ => (vec![&start], fit),
        };
        let mut pages = self.scan(&cursors, count, None, wire)?.into_iter();
        let (cursor, mut keys) = pages.next().expect("one page for each cursor");
        let reached = layout.position(cursor.parse().map_err(|_| Fault::unexpected("SCAN"))?);
        if reached != 0 && reached <= last {
            *next = reached.max(*next);
            return Ok((keys, count, false));
        }
        if let Some(beyond) = beyond.filter(|_| !keys.is_empty()) {
            let (_, theirs) = match pages.next() {
                Some(page) => page,
                None => self.scan(&[&beyond], count, None, wire)?.remove(0),
            };
            let theirs: HashSet<Key> = theirs.into_iter().collect();
            keys.retain(|key| !theirs.contains(key));
        }
        let examined = keys.len();
        Ok((keys, examined, true))
    }

    pub(super) fn draw(&mut self, left: &mut u64, wire: &mut Wire) -> Result<Page, Interrupt> {
        let draws = wire.fit(&self.sizer).min(*left as usize);
        self.packed.clear();
        (0..draws).for_each(|_| pack(&mut self.packed, [&b"RANDOMKEY"[..]]));
        let mut keys = Vec::new();
        for reply in wire.slice(&self.packed, draws, draws, &mut self.sizer)? {
            match reply {
                Ok(Value::BulkString(key)) => keys.push(key),
                Err(Fault::Forbidden(why)) => {
                    return Err(Interrupt::Fatal(format!(
                        "a sample of this server needs RANDOMKEY, or --full: {why}"
                    )));
                }
                other => drop(other?),
            }
        }
        *left -= draws as u64;
        Ok((keys, draws, *left == 0))
    }

    fn scan(
        &mut self,
        cursors: &[&String],
        count: usize,
        partition: Option<usize>,
        wire: &mut Wire,
    ) -> Result<Vec<(String, Vec<Key>)>, Interrupt> {
        wire.gauges.count.store(count, Relaxed);
        let (count_text, partition) = (count.to_string(), partition.map(|index| index.to_string()));
        let options = [
            ("MATCH", self.prefilter.pattern.as_deref()),
            ("COUNT", Some(count_text.as_bytes())),
            ("TYPE", self.prefilter.key_type.map(|key_type| key_type.name().as_bytes())),
            ("PARTITION", partition.as_deref().map(str::as_bytes)),
        ];
        let options =
            options.iter().filter_map(|&(name, value)| Some([name.as_bytes(), value?])).flatten();
        self.packed.clear();
        // A page takes long to parse. An empty one before it shows at once that the server is done.
        let is_marked = count >= MARKED_COUNT && partition.is_none();
        if is_marked {
            pack(&mut self.packed, EMPTY_SCAN.map(str::as_bytes));
        }
        for cursor in cursors {
            pack(&mut self.packed, [b"SCAN", cursor.as_bytes()].into_iter().chain(options.clone()));
        }
        let awaited = if is_marked { 1 } else { cursors.len() };
        let mut replies =
            wire.slice(&self.packed, awaited, count * cursors.len(), &mut self.sizer)?;
        if is_marked {
            replies = futures_lite::future::block_on(<dyn crate::upstream::Connection>::receive(
                &mut wire.connection,
                cursors.len(),
            ))?;
        }
        replies
            .into_iter()
            .map(|reply| Ok(page(reply?).ok_or_else(|| Fault::unexpected("SCAN"))?))
            .collect()
    }
}

fn page(reply: Value) -> Option<(String, Vec<Key>)> {
    let [cursor, keys] = <[Value; 2]>::try_from(reply.into_sequence().ok()?).ok()?;
    let key = |value| if let Value::BulkString(key) = value { Some(key) } else { None };
    let keys = keys.into_sequence().ok()?.into_iter().map(key).collect::<Option<_>>()?;
    Some((redis::from_redis_value(cursor).ok()?, keys))
}
