//! What the other dbs hold, for a job that has found too little in its own.

use std::collections::BTreeMap;

use redis::Value;

use super::primary::{Primary, pace_for_a_hint};
use crate::control::Sizer;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::paced::Slice;
use crate::keys::Key;
use crate::sample::OtherDb;
use crate::upstream::Info;

/// As many as a server has by default.
pub const MOST_OTHER_DBS: usize = 16;

/// Each db but `db` with its number of keys, by `INFO keyspace`, the fullest first.
pub fn keys_in_other_dbs(infos: &[Info], db: u32) -> Vec<(u32, u64)> {
    let mut others = BTreeMap::<u32, u64>::new();
    for (other, fields) in infos.iter().flat_map(|info| info.numbered("db")) {
        *others.entry(other).or_default() += fields.number::<u64>("keys").unwrap_or(0);
    }
    others.remove(&db);
    let mut others: Vec<(u32, u64)> = others.into_iter().collect();
    others.sort_by_key(|(_, keys)| std::cmp::Reverse(*keys));
    others
}

pub async fn weigh_other_dbs(job: &Job, others: &mut [OtherDb]) -> Result<(), Interrupt> {
    if others.is_empty() {
        return Ok(());
    }
    let mut primaries = Primary::connect_to_all(job, &pace_for_a_hint(job)?).await?;
    let Some(primary) = primaries.first_mut() else { return Ok(()) };
    let most = OtherDb::KEYS_WEIGHED as usize;
    let mut sizer = Sizer::up_to(most);
    for other in others {
        primary.select(other.db).await?;
        let names = primary.first_names(None, u64::MAX, most).await?;
        let ask = |slice: &mut Slice, key: &Key| slice.push([b"MEMORY", &b"USAGE"[..], key]);
        let replies = primary.connection.read_each(&names, &mut sizer, ask).await?;
        let size =
            |reply| if let Ok(Value::Int(bytes)) = reply { Some(bytes as f64) } else { None };
        let sizes: Vec<f64> = replies.into_iter().filter_map(size).collect();
        let mean = (!sizes.is_empty()).then(|| sizes.iter().sum::<f64>() / sizes.len() as f64);
        other.bytes = mean.map(|mean| (mean * other.keys as f64) as u64);
    }
    Ok(())
}
