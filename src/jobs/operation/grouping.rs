//! Which keys of a batch may share a command, and what an error to a command means for its keys.

use redis::Value;

use super::contract::{Answers, Capabilities};
use crate::jobs::round::{Item, Outcome};
use crate::upstream::{Fault, Reply, Slots};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sharing {
    All,
    BySlot,
    None,
}

#[derive(Debug)]
pub(super) struct Grouping {
    is_cluster: bool,
    sharing: Sharing,
    /// The latest batch's indexes, group after group, and where each group ends.
    order: Vec<usize>,
    ends: Vec<usize>,
}

impl Grouping {
    pub(super) fn new(capabilities: Capabilities) -> Self {
        let is_cluster = capabilities.is_cluster;
        let sharing = if is_cluster { Sharing::BySlot } else { Sharing::All };
        Self { is_cluster, sharing, order: Vec::new(), ends: Vec::new() }
    }

    /// Makes as few groups of `items` as the server allows.
    pub(super) fn share(&mut self, items: &[Item]) {
        self.separate(items);
        match self.sharing {
            Sharing::None => {}
            Sharing::All => self.ends = vec![items.len()],
            Sharing::BySlot => {
                let slots: Vec<u16> = items.iter().map(|item| Slots::of_key(&item.key)).collect();
                self.order.sort_unstable_by_key(|index| slots[*index]);
                let slot_at = |place: usize| self.order.get(place).map(|index| slots[*index]);
                self.ends.retain(|end| slot_at(end - 1) != slot_at(*end));
            }
        }
    }

    /// Makes a group of each of `items`.
    pub(super) fn separate(&mut self, items: &[Item]) {
        self.order.clear();
        self.order.extend(0..items.len());
        self.ends.clear();
        self.ends.extend(1..=items.len());
    }

    /// The indexes of each group's items.
    pub(super) fn groups(&self) -> impl Iterator<Item = &[usize]> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, end)| &self.order[start..*end])
    }

    /// Hands each group's reply to `read`, which sets its outcomes, and deals with the errors.
    pub(super) fn read(
        &mut self,
        replies: Vec<Reply>,
        mut read: impl FnMut(&[usize], Reply, &mut Answers) -> Result<(), Fault>,
    ) -> Answers {
        let mut answers = Answers::all(Outcome::Again, self.order.len(), None);
        let mut sharing = self.sharing;
        for (group, reply) in self.groups().zip(replies) {
            let Err(fault) = read(group, reply, &mut answers) else { continue };
            let outcome = match fault {
                Fault::KeyForbidden(why) if group.len() == 1 => Outcome::Refused(why.into()),
                Fault::Moved if self.is_cluster => Outcome::Moved,
                Fault::KeyForbidden(_) => {
                    sharing = Sharing::None;
                    Outcome::Again
                }
                // A service may look standalone and still shard, and not always by the usual slots.
                Fault::CrossSlot if group.len() > 1 => {
                    let is_first = self.sharing == Sharing::All;
                    sharing = if is_first { Sharing::BySlot } else { Sharing::None };
                    Outcome::Again
                }
                // A script that fails midway keeps its earlier writes.
                Fault::Other(_) => {
                    answers.stop(fault);
                    Outcome::InDoubt
                }
                _ => {
                    answers.stop(fault);
                    Outcome::Again
                }
            };
            answers.set(group, &outcome);
        }
        self.sharing = sharing;
        answers
    }
}

/// The number in a reply that should be one.
pub(super) fn integer(reply: Reply) -> Result<i64, Fault> {
    match reply? {
        Value::Int(number) => Ok(number),
        _ => Err(Fault::unexpected("a batch")),
    }
}
