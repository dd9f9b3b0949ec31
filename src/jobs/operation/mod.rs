//! What is done with selected keys. Each operation is one file behind `contract::Operation`.

mod contract;
mod copy_then_unlink;
mod expire;
mod grouping;
mod headroom;
mod restore;
mod sample;
mod script;
mod unlink;

pub(super) use contract::{
    Answers, Capabilities, Change, Effect, MetAgain, Operation, Site, absent_key, leave_untouched,
};

use super::interrupt::Interrupt;
use super::paced::PacedConnection;
use super::plan::{Action, Plan};

pub(super) enum Step {
    Preview(Box<dyn Operation>),
    Change(Box<dyn Change>),
}

/// Makes one lane's operation, and checks that the server can do what it needs.
pub(super) async fn start(
    plan: &Plan,
    site: &Site,
    connection: &mut PacedConnection,
) -> Result<Step, Interrupt> {
    let change: Box<dyn Change> = match &plan.action {
        Action::Unlink => Box::new(unlink::Unlink::new(site)),
        Action::Expire(ttl) => Box::new(expire::Expire::new(*ttl, site)),
        Action::Restore(rules) => {
            Box::new(restore::Restore::start(*rules, site, connection).await?)
        }
        Action::CopyThenUnlink { largest_copy } => Box::new(
            copy_then_unlink::CopyThenUnlink::start(*largest_copy, plan, site, connection).await?,
        ),
        Action::Sample(options) => {
            let sample = sample::Sample::start(options.size, connection).await?;
            return Ok(Step::Preview(Box::new(sample)));
        }
    };
    Ok(if plan.makes_changes { Step::Change(change) } else { Step::Preview(change) })
}
