//! The three questions on which results depend: is this whole, is this ours, and may this be deleted.
//!
//! Each has one function here, for every kind of endpoint. They take facts, and do no I/O.

use crate::entry::Entry;
use crate::ledger::book::{Record, Role};
use crate::wire::message::Certainty;

/// What is known of a folder that is useful only whole, after its files have been sent.
#[derive(Clone, Copy, Debug)]
pub(super) struct GroupFacts {
    /// The source lists just what it did before the files were sent.
    pub(super) source_held_still: bool,
    pub(super) all_was_readable: bool,
    pub(super) all_arrived: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Readiness {
    Whole,
    /// What arrived may be of two saves. Another round may get one.
    Changed,
    Incomplete,
}

/// Decides whether a finished folder may be committed under its own name.
pub(super) fn wholeness(facts: GroupFacts) -> Readiness {
    if !facts.source_held_still {
        Readiness::Changed
    } else if facts.all_was_readable && facts.all_arrived {
        Readiness::Whole
    } else {
        Readiness::Incomplete
    }
}

/// Whose an entry of the destination is, as one source sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ownership {
    /// The source wrote it, and nobody has changed it since.
    Ours,
    /// The same, but the source may no longer have it, and not by a deletion of the user's.
    OnlyCopy,
    /// A pass from the source set out to write it, and has not recorded how that ended.
    Claimed,
    /// The source wrote it, and a prune is removing it, or was killed while it did.
    Condemned,
    /// The source wrote it, and it has been changed since.
    Altered,
    Foreign,
}

/// Decides whose `copy` is. `record` is the source's record of its path.
pub(super) fn ownership(record: Option<&Record>, copy: &Entry) -> Ownership {
    let Some(record) = record else {
        return Ownership::Foreign;
    };
    match record.role {
        Role::Claimed => Ownership::Claimed,
        Role::Pruned if record.describes(copy) => Ownership::Condemned,
        Role::Shared | Role::Diverted | Role::Pruned | Role::Found => Ownership::Foreign,
        _ if !record.describes(copy) => Ownership::Altered,
        Role::Owner => Ownership::Ours,
        Role::Released | Role::Unconfirmed => Ownership::OnlyCopy,
    }
}

/// Why something is to be deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Deletion {
    /// The source lacks it, and the user asked for an exact copy.
    Mirror,
    /// The source has deleted it, and nobody is watching.
    Follow,
    /// The source has something of another kind at its path, or at a path above it.
    Obstacle,
    /// A policy no longer wants it at the destination.
    PruneCopy,
    /// A policy no longer wants it at the source. With how sure it is that the destination has the same content.
    PruneSource(Option<Certainty>),
}

/// Decides whether `entry` may go without being kept anywhere. `record` is as for [`ownership`].
pub(super) fn may_delete(why: Deletion, record: Option<&Record>, entry: &Entry) -> bool {
    use Ownership::{Claimed, Condemned, OnlyCopy, Ours};
    let ownership = ownership(record, entry);
    match why {
        Deletion::Mirror => !record.is_some_and(Record::may_be_only_copy),
        Deletion::Follow => matches!(ownership, Ours | Condemned),
        Deletion::Obstacle => matches!(ownership, Ours | OnlyCopy | Claimed),
        // A folder holds no data, and goes only if it is empty.
        Deletion::PruneCopy => {
            matches!(ownership, Ours | OnlyCopy | Condemned)
                || ownership == Claimed && entry.is_folder()
        }
        // A file that is open for writing can change after it was compared.
        Deletion::PruneSource(sameness) => {
            sameness.is_some_and(|certainty| certainty != Certainty::Open)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Deletion::*;
    use super::*;
    use crate::entry::{Kind, Stamp, Status, Timestamp};
    use crate::path::RelativePath;

    fn file() -> Entry {
        let status = Status::new(0o644, 1, Timestamp::default());
        Entry {
            path: RelativePath::new("a").unwrap(),
            kind: Kind::File,
            status,
            settled: true,
        }
    }

    #[test]
    fn each_reason_deletes_only_what_it_has_the_right_to() {
        let file = file();
        let same = file.status.copy_stamp();
        let changed = Stamp(1);
        for (record, allowed) in [
            (None, &[Mirror][..]),
            (Some((Role::Found, same)), &[Mirror]),
            (Some((Role::Pruned, same)), &[Mirror, Follow, PruneCopy]),
            (Some((Role::Pruned, changed)), &[Mirror]),
            (Some((Role::Owner, changed)), &[Mirror]),
            (
                Some((Role::Owner, same)),
                &[Mirror, Follow, Obstacle, PruneCopy],
            ),
            (Some((Role::Claimed, Stamp::NONE)), &[Mirror, Obstacle]),
            (Some((Role::Released, same)), &[Obstacle, PruneCopy]),
            (Some((Role::Unconfirmed, same)), &[Obstacle, PruneCopy]),
            (Some((Role::Released, changed)), &[]),
        ] {
            let record = record.map(|(role, copy)| Record::new(0, role, &file, copy));
            let mut reasons = vec![Mirror, Follow, Obstacle, PruneCopy];
            reasons.retain(|why| may_delete(*why, record.as_ref(), &file));
            assert_eq!(reasons, allowed, "{record:?}");
        }
    }

    #[test]
    fn source_loses_only_what_is_closed_and_has_a_copy() {
        let sameness = [
            None,
            Some(Certainty::Open),
            Some(Certainty::Recent),
            Some(Certainty::Settled),
        ];
        let verdicts = sameness.map(|sameness| may_delete(PruneSource(sameness), None, &file()));
        assert_eq!(verdicts, [false, false, true, true]);
    }

    #[test]
    fn group_is_whole_only_if_every_fact_says_so() {
        for (source_held_still, all_was_readable, all_arrived, expected) in [
            (true, true, true, Readiness::Whole),
            (false, true, true, Readiness::Changed),
            (true, false, true, Readiness::Incomplete),
            (true, true, false, Readiness::Incomplete),
        ] {
            assert_eq!(
                wholeness(GroupFacts {
                    source_held_still,
                    all_was_readable,
                    all_arrived
                }),
                expected
            );
        }
    }
}
