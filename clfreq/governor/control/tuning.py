"""The tuned numbers of the controllers. ``python benchmarks/replay --tuning`` shows what a change to one does."""

# Waking.
TICK_S = 0.05  # while something is being measured, or a turn may end
STEADY_TICK_S = 0.2
REPLAN_S, MEASURING_REPLAN_S = 0.4, 0.2  # or sooner, when a measurement comes in
REPLAN_SHARE, LONGEST_REPLAN_S = 0.08, 2.0  # a choice stands for this share of the time that its turn has lasted
REPLAN_IN_HAND_S = 0.02  # but no longer than it takes to earn or to spend this much
OTHER_LIMIT = 0.005  # or until a rank's slack has changed by this much
NAP_SHARE, LONGEST_NAP_S = 0.02, 0.1  # news of other work may wait for this share of a turn so far

# Giving the lease back. A GPU that idles at a high lock draws more than one that may rest.
IDLE_S, IDLE_AT_HIGH_CLOCK_S = 0.4, 0.25
SHORTEST_IDLE_S = 0.12
HIGH_CLOCK = 0.75  # of the top one
USUAL_GAP = 1.3  # a gap that is no more than this many times the longest so far is expected to end

# Turns.
OWN_SWITCHES = 3  # a turn with clocks of its own lasts for this many switches
OUTSTAYED = 2.0  # a turn that is this many times its usual length is not expected to end
FIRST_LAUNCH_S, FIRST_LAUNCH_SWITCHES = 0.33, 10  # after both, a launch may be the only one, and gets predicted clocks
SLOW_FEEDBACK_S = 0.25  # a launch this long is planned for once, since its speed shows only at its end
MEMORY_FEEDBACK_S = 1.5  # unless it is this long, and its memory utilisation shows its speed as it goes
MEMORY_READING_S = 0.2  # after its lag, until that has been read
SHARP_UTILISATION, FAINT_FEEDBACK_S = 0.25, 5.0  # a lower one is too coarse to prefer to a shorter launch's end

# The budget.
AIM = 0.99  # of the limit
OVERDRAFT_S = 0.08  # of the 0.1 s that the limit leaves for trials and surprises
POOLED_ERROR = 0.03  # margins for smaller errors are added as independent ones are
TOGETHER_DEVIATIONS = 2.0  # the margin on settings taken as a whole, which may all rest on a few launches at stock
COUPLED_SHARE = 0.5  # of that, for a GPU whose delays add to those of others
AS_FAST_AS_STOCK = 0.004  # the slowdown with which a rank may come to a meeting
REACTION_SWITCHES = 1.25  # one may be under way when another is needed
CUSHION = 0.3  # of the time that it takes to react is kept in hand, where workloads take turns
CUSHION_S = 0.05  # beyond what the best settings of the main workloads need
MAIN_WORKLOAD = 0.15  # of the recent time
SPEND_OVER_S, LONGEST_SPEND_OVER_S = 3.0, 20.0  # time in hand is spent, and a debt repaid, over this long
SPEND_OVER_SHARE = 0.125  # or this share of the run, between the two
LEAST_HOLD_S = 0.05  # a setting is left when it is affordable for less
EXIT_S = 0.025  # before the time in hand runs out
DWELL_S = 0.4  # a move must be affordable for this long

# The price of time, as shares of the power at stock.
LEAST_PRICE = 0.004
COUPLED_PRICE = 0.1  # a rank's time also costs the others' wait
LIMITED_COUPLED_PRICE = 0.03  # but under a limit, they mostly take that time anyway
TIE_BREAK, MOST_TIE_BREAK = 2.0, 0.2  # how strongly time in hand lowers the price, so that two settings take turns

# Choosing, in shares of the cost at stock.
WORTH_LEAVING_STOCK = 0.004
WORTH_A_MOVE = 0.0015
CAUTION = 0.5  # deviations are added to a cost, so that a wild guess is tried by its promise and not simply held
HASTY_S = 1.0  # a move that comes sooner after the last must be worth more, in proportion
HELD_BACK = 0.01  # the limit is named as the reason if it costs this much

# Trials.
WORTH_A_TRIAL = 0.003  # of the work to come
FUTURE_S = 5.0  # work is expected to go on for as long again as it has, and this much more
FIRST_TRIALS, TRIALS_PER_DOUBLING = 2, 1.5  # of the time that the work has lasted
REMEMBERED_TRIAL = 0.5  # what each remembered setting counts for among those
SHORTEST_TRIAL_S = 0.11  # the budget may cut one this short, which is enough to rule out the worst
TRIAL_LAG_S = 0.1  # from the end of a trial's work until its readings are in
PART_TRIAL_S, PART_TRIAL_SHARE = 0.4, 0.3  # a trial takes no more of a long launch than the greater of these
SLOWEST_WHOLE_TRIAL = 1.5  # a trial of a whole launch is cut at this many times its time at stock
LONGEST_TRIALS = 1.5  # a setting that is still not measured after this many times the longest trial is given up
LEAST_PART = 0.25  # of a long launch; a shorter trial is lost in the launch's noise
KNOWN_REST_ERROR = 0.03  # of the time at the setting that has the rest of that launch
LOWEST_TRIAL = 0.3  # of the stock core clock
LONG_TAILS = 1.5  # the model's errors are this much wider than its deviations say
WIDEST_DOUBT = 0.4
OPEN_DEVIATIONS = 2.0  # a trial goes on while it is within this many of the best
PROBE_BELOW, PROBE_AFTER_S = 0.9, 0.3  # a GPU that is busy for less of the time is tried at that share of its clock
LOWEST_PROBE = 0.75
WASTE_S, WASTE_SHARE = 0.2, 0.002  # a job that has lost the energy of this long and this share is thrifty:
WORTH_A_GAMBLE = 0.012  # a trial must then be worth this much

# Measuring stock at first.
STOCK_TRIALS = 1.15  # times the time of a trial, since the last reading is cut short
STOCK_NEWS_S = 0.25  # from the end of that work until its power is known

# Measuring stock again.
CHECK_S = 0.22
CHECK_SHARE, GOOD_ERROR = 0.01, 0.004  # the share of the time at stock, at this error; it goes with the error's square
LEAST_CHECK_SHARE, LEAST_LIMITED_CHECK_SHARE = 0.005, 0.01  # under a limit, a change that hides must be found soon
AMPLE_S = 0.3  # unless this much is in hand
ENERGY_ERRORS = 4  # an error of energy counts for this much less, since the report gives the saving with its interval
HIDDEN_CHANGE, HIDDEN_S = 0.1, 0.1  # a check is due when a change of this size could have cost this much unseen
FIRST_CHECK_SHARE = 0.04  # while the comparison is only remembered
VAGUE_ERROR = 0.025  # of a comparison's time; a greater one calls for sooner checks, and then for longer ones
VAGUE_CHECK_SHARE, FIRST_VISITS = 0.06, 3
PACED_CHECK_SHARE = 0.025  # until that many visits, where the GPU waits: progress is not believed sooner
HOST_CHECK_ERRORS = 4  # progress drifts with the host: under a limit the share is this many errors, up to that one
NO_SURER, MOST_CHECK_LENGTHS = 0.8, 4  # a check that leaves this much of the error is followed by a longer one
CHECKS_APART = 4  # times their length, at least
SURE_DEVIATIONS = 1.5  # a saving that is no more than this many errors gets the most checks
CHECK_COST = 0.003  # of the cost at stock: the most that checks may forgo
MOST_CHECK_SHARES = 0.02, 0.25  # but that allows at least the first share, and at most the second
