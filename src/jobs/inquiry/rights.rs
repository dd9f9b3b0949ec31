//! Finds out in a dry run whether the real run may send its commands.
//!
//! A server checks a command when it is queued, so each is queued in a transaction that is never
//! run. Where MULTI is forbidden they do run, and so each is harmless in itself too.

use redis::Value;

use crate::jobs::condition::{Conditions, FieldTtls};
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::operation::absent_key;
use crate::jobs::plan::{Action, Plan};
use crate::keys::Name;
use crate::upstream::{Connection, Fault, pack};

/// A command, and its arguments before and after a key.
#[derive(Clone, Copy)]
enum Probe {
    OnKey(&'static str, &'static [&'static str]),
    Keyless(&'static [&'static str]),
}

const UNLINK: Probe = Probe::OnKey("UNLINK", &[]);
const EVAL: Probe = Probe::Keyless(&["EVAL", "return 0", "0"]);
const EVALSHA: Probe =
    Probe::Keyless(&["EVALSHA", "0000000000000000000000000000000000000000", "0"]);

/// What the real run sends and the dry run does not. The change itself comes first.
fn probes(plan: &Plan) -> Vec<Probe> {
    match plan.action {
        Action::Unlink if Conditions::new(plan, FieldTtls::Impossible, None).is_empty() => {
            vec![UNLINK]
        }
        Action::Unlink => vec![UNLINK, EVAL, EVALSHA],
        Action::CopyThenUnlink { .. } => {
            vec![UNLINK, EVAL, EVALSHA, Probe::OnKey("DUMP", &[]), Probe::OnKey("PTTL", &[])]
        }
        Action::Expire(_) => vec![Probe::OnKey("PEXPIRE", &["1000"]), EVAL, EVALSHA],
        Action::Restore(_) => vec![Probe::OnKey("RESTORE", &["0", "-"])],
        Action::Sample(_) => Vec::new(),
    }
}

impl Probe {
    fn command(self) -> &'static str {
        match self {
            Self::OnKey(command, _) => command,
            Self::Keyless(words) => words[0],
        }
    }

    async fn send(
        self,
        key: &[u8],
        connection: &mut dyn Connection,
    ) -> Result<Option<Fault>, Fault> {
        let mut packed = Vec::new();
        match self {
            Self::OnKey(command, rest) => {
                let rest = rest.iter().map(|word| word.as_bytes());
                pack(&mut packed, [command.as_bytes(), key].into_iter().chain(rest));
            }
            Self::Keyless(words) => pack(&mut packed, words.iter().map(|word| word.as_bytes())),
        }
        Ok(connection.exchange(&packed, 1).await?.remove(0).err())
    }
}

/// These are warnings, since a login that may only read can make a dry run for one that may write.
pub async fn check_rights(job: &Job) -> Result<(), Interrupt> {
    let probes = probes(&job.plan);
    let absent = absent_key();
    let examples = job.recorder.record().report.examples.clone();
    let warn = |warning: String| job.recorder.record().warn(warning);
    let topology = job.host.servers.discover().await?;
    for primary in topology.primaries() {
        let mut connection = job.connect(&primary.endpoint).await?;
        let is_queued = connection.call_if_allowed::<Value>(&["MULTI"]).await? == Some(Value::Okay);
        for probe in &probes {
            let command = probe.command();
            match probe.send(absent.as_bytes(), &mut *connection).await? {
                Some(Fault::Forbidden(why) | Fault::UnknownCommand(why)) => warn(format!(
                    "the real run would fail, because it needs {command}, which the server forbids ({why})"
                )),
                Some(Fault::Replacing(why)) if command == probes[0].command() => {
                    warn(format!(
                        "the real run would wait, because the server takes no changes ({why})"
                    ));
                }
                _ => {}
            }
        }
        // A real key's name goes out only where its command cannot run.
        for Name(key) in examples.iter().filter(|_| is_queued) {
            if let Some(Fault::KeyForbidden(_)) = probes[0].send(key, &mut *connection).await? {
                warn(format!(
                    "the real run would leave the keys that this login may not change, such as {}",
                    Name(key.clone())
                ));
                break;
            }
        }
    }
    Ok(())
}
