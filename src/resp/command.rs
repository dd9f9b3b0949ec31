//! Tells from a request's words what it does to pairing.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Arguments, Words};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Effect {
    /// One reply, as soon as the server gets to it.
    #[default]
    Ordinary,
    /// One reply, whenever its event comes.
    Blocks,
    /// Replies no longer follow requests one to one.
    EndsPairing,
    OpensTransaction,
    RunsTransaction,
    DropsTransaction,
    Resets,
    LogsIn,
    Selects(u32),
    /// Its reply holds the addresses of cluster nodes.
    Lists(Listing),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Listing {
    Slots,
    Shards,
    Nodes,
}

/// Which later word can still change the effect.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Awaiting {
    #[default]
    Name,
    ClientSubcommand,
    ClusterSubcommand,
    BlockOption,
    /// None can, but the words of a blocking command are kept.
    RestOfBlocking,
    Db,
    Nothing,
}

/// Longer than any word that matters here.
const WORD: usize = 32;

/// The commands that a server says can block, in lower case.
pub type BlockingCommands = Arc<[Box<[u8]>]>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Classifier {
    word: [u8; WORD],
    length: usize,
    awaiting: Awaiting,
    effect: Effect,
    /// Of the last command that could block.
    kept: Words,
    /// Beside those that are known here.
    #[serde(skip)]
    learned: BlockingCommands,
}

impl Classifier {
    pub(super) fn learn(&mut self, commands: BlockingCommands) {
        self.learned = commands;
    }

    /// The effect of the request that just ended.
    pub(super) fn finish(&mut self) -> Effect {
        self.awaiting = Awaiting::Name;
        std::mem::take(&mut self.effect)
    }

    /// The words of the request that just ended, if its effect was `Blocks`.
    pub(super) fn take_words(&mut self) -> Words {
        std::mem::take(&mut self.kept)
    }
}

impl Arguments for Classifier {
    #[inline]
    fn piece(&mut self, bytes: &[u8]) {
        match self.awaiting {
            Awaiting::Nothing => return,
            Awaiting::BlockOption | Awaiting::RestOfBlocking => self.kept.piece(bytes),
            _ => {}
        }
        for (slot, byte) in self.word[self.length..].iter_mut().zip(bytes) {
            *slot = byte.to_ascii_lowercase();
        }
        self.length = (self.length + bytes.len()).min(WORD);
    }

    #[inline]
    fn end_argument(&mut self) {
        let word = &self.word[..std::mem::take(&mut self.length)];
        (self.effect, self.awaiting) = match (self.awaiting, word) {
            (Awaiting::Nothing, _) => return,
            (Awaiting::Name, b"client") => (Effect::Ordinary, Awaiting::ClientSubcommand),
            (Awaiting::Name, b"xread" | b"xreadgroup") => {
                self.kept = Words::starting_with(word);
                (Effect::Ordinary, Awaiting::BlockOption)
            }
            (Awaiting::Name, b"cluster") => (Effect::Ordinary, Awaiting::ClusterSubcommand),
            (Awaiting::ClusterSubcommand, word) => (effect_of_cluster(word), Awaiting::Nothing),
            (Awaiting::Name, b"select") => (Effect::Ordinary, Awaiting::Db),
            (Awaiting::Db, digits) => {
                let db = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
                (db.map_or(Effect::Ordinary, Effect::Selects), Awaiting::Nothing)
            }
            (Awaiting::Name, name) => {
                let effect = effect_of(name);
                let is_learned =
                    effect == Effect::Ordinary && self.learned.iter().any(|it| **it == *name);
                if effect == Effect::Blocks || is_learned {
                    self.kept = Words::starting_with(name);
                    (Effect::Blocks, Awaiting::RestOfBlocking)
                } else {
                    (effect, Awaiting::Nothing)
                }
            }
            (Awaiting::ClientSubcommand, b"reply") => (Effect::EndsPairing, Awaiting::Nothing),
            (Awaiting::ClientSubcommand, _) => (Effect::Ordinary, Awaiting::Nothing),
            (Awaiting::BlockOption, b"block") => {
                self.kept.end_argument();
                (Effect::Blocks, Awaiting::RestOfBlocking)
            }
            (Awaiting::BlockOption | Awaiting::RestOfBlocking, _) => {
                self.kept.end_argument();
                return;
            }
        };
    }
}

/// Whether pairing keeps the words of this command while it blocks. `name` is in lower case.
pub fn is_known_to_block(name: &[u8]) -> bool {
    matches!(name, b"xread" | b"xreadgroup") || effect_of(name) == Effect::Blocks
}

fn effect_of(name: &[u8]) -> Effect {
    match name {
        b"blpop" | b"brpop" | b"brpoplpush" | b"blmove" | b"blmpop" | b"bzpopmin" | b"bzpopmax"
        | b"bzmpop" | b"wait" | b"waitaof" => Effect::Blocks,
        b"subscribe" | b"psubscribe" | b"ssubscribe" | b"unsubscribe" | b"punsubscribe"
        | b"sunsubscribe" | b"monitor" | b"sync" | b"psync" | b"replconf" => Effect::EndsPairing,
        b"multi" => Effect::OpensTransaction,
        b"exec" => Effect::RunsTransaction,
        b"discard" => Effect::DropsTransaction,
        b"reset" => Effect::Resets,
        // Where a password is needed, HELLO succeeds only with it.
        b"auth" | b"hello" => Effect::LogsIn,
        _ => Effect::Ordinary,
    }
}

fn effect_of_cluster(subcommand: &[u8]) -> Effect {
    match subcommand {
        b"slots" => Effect::Lists(Listing::Slots),
        b"shards" => Effect::Lists(Listing::Shards),
        b"nodes" | b"replicas" | b"slaves" => Effect::Lists(Listing::Nodes),
        _ => Effect::Ordinary,
    }
}
