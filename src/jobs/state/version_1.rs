//! Reads job state of format version 1.

use bytes::Buf;
use serde_json::{Value, json};

use super::folder::Folder;
use super::ledger::Names;

/// Where the frames of a backup begin.
const FIRST_FRAME: u64 = 28;

/// Turns the JSON of a record into that of version 2.
pub(super) fn migrate(text: &str) -> Option<Value> {
    let mut job: Value = serde_json::from_str(text).ok()?;
    let makes_changes = job.get("spec")?.get("execute")? == true;
    let is_from_list = !job["spec"]["select"]["keys_from"].is_null();
    let reads_a_file = !job.get("listed")?.is_null();
    // Not every file of this version has the field.
    job.get_mut("report")?.as_object_mut()?.insert("is_from_list".into(), is_from_list.into());

    job["report"]["db"] = job["spec"]["select"]["db"].as_u64().unwrap_or(0).into();

    let mut passes = job.get_mut("passes")?.take();
    let mut backup_length = 0;
    let mut claimed = 0;
    let mut last_number = 0;
    for pass in passes.as_array_mut()? {
        last_number = last_number.max(pass.get("number")?.as_u64()?);
        for part in pass.get_mut("parts")?.as_array_mut()? {
            backup_length = part["backup"]["length"].as_u64().unwrap_or(backup_length);
            migrate_part(part)?;
        }
        let tally = pass.get_mut("tally")?.as_object_mut()?;
        let count = |field: &str| tally.get(field).and_then(Value::as_u64).unwrap_or(0);
        let unchanged = ["refused", "missing", "protected", "existing", "expired"].map(count);
        let changed = count("returned").saturating_sub(unchanged.iter().sum());
        claimed += changed;
        let previewed = count("rehearsed");
        tally.insert("previewed".into(), previewed.into());
        // Its ranges could drop keys, so the scan must end with a walk that finds nothing.
        if makes_changes && !reads_a_file {
            tally.insert("changed".into(), 1.into());
            pass["rewalks"] = json!({"fewest": null, "futile": 0});
        }
    }

    let ledger = job.get_mut("ledger")?.as_object_mut()?;
    let count = |field: &str| ledger.get(field).and_then(Value::as_u64).unwrap_or(0);
    let unclaimed = (count("changed") + count("unconfirmed")).saturating_sub(claimed);
    ledger.insert("unclaimed".into(), unclaimed.into());
    // As a batch in flight, they are logged when the job is taken up.
    let doubts = ledger.remove("doubts").unwrap_or(json!([]));
    ledger.insert("in_flight".into(), json!({"0": doubts}));
    let unlogged: Vec<String> =
        serde_json::from_value(ledger.remove("unlogged").unwrap_or(json!([]))).ok()?;
    let pending: String = unlogged.into_iter().map(|name| name + "\n").collect();

    job["passes"] = json!({"list": passes, "last_number": last_number});
    job["backup_length"] = backup_length.into();
    job["journal"] = json!({"generation": 0, "offset": 0});
    job["log"] = json!({"length": null, "pending": pending});
    Some(job)
}

fn migrate_part(part: &mut Value) -> Option<()> {
    if let Some(list) = part.get("list") {
        let first = list["first"].as_u64().unwrap_or(0);
        *part = json!({"list": {"first": first, "next": list["offset"], "end": list["length"]}});
    } else if let Some(backup) = part.get("backup") {
        let offset = backup["offset"].as_u64()?;
        *part = if backup["direction"] == "newest_first" {
            json!({"backup": {"first": FIRST_FRAME, "next": FIRST_FRAME, "end": offset}})
        } else {
            json!({"backup": {"first": FIRST_FRAME, "next": offset, "end": backup["length"]}})
        };
    }
    Some(())
}

/// The batches that lanes had in flight at a crash. Each has a file: a CRC-32 of the rest, a
/// length, and that many bytes of names.
pub(super) fn batches_in_flight(folder: &Folder) -> Vec<Names> {
    let parse = |file: Vec<u8>| {
        let mut rest = &file[..];
        let checksum = rest.try_get_u32_le().ok()?;
        let length = rest.try_get_u32_le().ok()? as usize;
        let packed = rest.get(..length)?;
        (crc32fast::hash(&file[4..8 + length]) == checksum).then(|| Names::unpack(packed))
    };
    let paths = folder.disk.list(&folder.version_1_journals());
    paths.iter().filter_map(|path| parse(folder.disk.read(path).ok()?)).collect()
}
