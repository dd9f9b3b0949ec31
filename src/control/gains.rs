//! The numbers of the control law that follow from nothing else. The simulation halves and doubles
//! each of them, and must still keep its targets and its rates.

#[derive(Debug, Clone, Copy)]
pub(super) struct Gains {
    /// The slice, as a part of the longest one, with which work begins.
    pub first_fraction: f64,
    pub lowest_fraction: f64,
    /// Below this fraction, the share of the server's time falls with the slice.
    pub full_share_fraction: f64,
    /// How much of the gap between p99 and the aim one window closes.
    pub steering: f64,
    /// The most that one window adds to the slice.
    pub growth: f64,
    /// The most that it takes away for a high tail alone, which may be someone else's spike.
    pub tail_cut: f64,
    /// What it takes away when many requests are late, or when a rest begins.
    pub deep_cut: f64,
    /// The part of a window's requests that counts as many.
    pub many_late: f64,
    /// The part of the room under the target that is left for the hop from the client.
    pub hop_margin: f64,
    /// This many windows in a row over the target are no lone stall.
    pub sustained_windows: f64,
    /// Over how long the recent rate of late requests is taken.
    pub memory_seconds: f64,
    /// How long a debt may take to repay. The rest is forgiven, since the stall may not have been ours.
    /// That time grows while lateness keeps coming with our work.
    pub shortest_rest_seconds: f64,
    pub longest_rest_seconds: f64,
    pub rest_growth: f64,
    /// Out of debt, it falls again by a factor of e in this time.
    pub rest_memory_seconds: f64,
    /// Work stops this briefly and this often, to keep the baseline current.
    pub remeasure_for_seconds: f64,
    pub remeasure_every_seconds: f64,
    /// The baseline covers between one and two generations. A generation ends with this much
    /// quiet, or at this age, because a long job leaves little quiet.
    pub generation_quiet_seconds: f64,
    pub generation_age_seconds: f64,
    /// A source that has had no request for this long has no say.
    pub silence_seconds: f64,
    /// A request that is this much overdue waits on something other than the server's queue.
    pub longest_brake_seconds: f64,
    /// How much of the estimate of freeing in the background outlasts a batch that shows none.
    pub freeing_memory: f64,
}

impl Default for Gains {
    fn default() -> Self {
        Self {
            first_fraction: 0.4,
            lowest_fraction: 0.12,
            full_share_fraction: 0.4,
            steering: 0.4,
            growth: 0.3,
            tail_cut: 0.05,
            deep_cut: 0.4,
            many_late: 0.2,
            hop_margin: 0.15,
            sustained_windows: 4.0,
            memory_seconds: 1.0,
            shortest_rest_seconds: 0.1,
            longest_rest_seconds: 100.0,
            rest_growth: 4.0,
            rest_memory_seconds: 20.0,
            remeasure_for_seconds: 0.08,
            remeasure_every_seconds: 10.0,
            generation_quiet_seconds: 2.5,
            generation_age_seconds: 30.0,
            silence_seconds: 1.0,
            longest_brake_seconds: 0.02,
            freeing_memory: 0.45,
        }
    }
}
