//! The behaviour that every backend must have, as tests.
//!
//! Enable the `conformance` feature, and put one line in a test file:
//!
//! ```no_run
//! cofferdam::conformance_tests!(cofferdam::ProcessBackend::new());
//! ```
//!
//! The sandbox needs a POSIX shell, coreutils, `setsid` and git, and the host needs git. A case that
//! needs more, such as Python or a JDK, is listed as not run if the sandbox lacks it; with the
//! variable `CI` set, it fails. Later releases add cases.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "these are tests")]

mod changes;
mod commands;
mod commits;
mod confinement;
mod file_edits;
mod files;
mod frozen;
mod governance;
mod harness;
mod limits;
mod network;
mod snapshots;
mod software;
mod state;
mod steps;
mod sync;
mod work;
mod workspace;

use std::sync::Arc;

use harness::Harness;
use network::{credentials, reach, streams};

use crate::Backend;

/// Defines a test for each case of the [conformance suite](crate::conformance), on this backend.
#[macro_export]
macro_rules! conformance_tests {
    ($backend:expr) => {
        $crate::__conformance_cases!($crate::__conformance_tests, $backend);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __conformance_tests {
    ($backend:expr; $($subject:ident: $($case:ident),+;)+) => {$($(
        #[test]
        fn $case() {
            $crate::conformance::__run($backend, stringify!($case));
        }
    )+)+};
}

#[doc(hidden)]
#[macro_export]
macro_rules! __conformance_cases {
    ($then:path, $backend:expr) => {
        $then! { $backend;
            commands:
                outputs_and_the_exit_code_are_kept_apart,
                a_background_child_that_holds_the_pipe_does_not_hold_up_the_result,
                timeout_kills_a_child_that_left_the_session,
                timeout_gives_a_grace_and_then_kills,
                a_command_given_no_input_reads_end_of_file,
                a_kill_or_exit_124_is_not_taken_for_a_limit,
                endless_output_keeps_its_head_and_tail,
                a_slow_reader_slows_its_own_command_and_no_other,
                fifty_megabytes_pass_through_cat_unchanged,
                odd_arguments_names_and_variables_arrive_unchanged,
                killing_every_process_leaves_the_sandbox_answering,
                directory_and_environment_are_as_given,
                input_and_output_stream_while_the_command_runs,
                a_signal_reaches_the_command,
                dropping_a_command_kills_it_and_detaching_does_not,
                many_commands_run_at_once,
                a_terminal_is_real_and_can_be_resized,
                a_command_that_cannot_start_is_a_typed_error,
                a_destroyed_sandbox_says_so,
                a_detached_command_keeps_its_exit_and_recent_output,
                events_are_streamed_until_the_sandbox_ends;
            limits:
                the_memory_limit_is_named_and_the_next_command_runs,
                the_process_that_takes_the_memory_is_killed_and_no_other,
                the_process_limit_is_named_and_the_next_command_runs,
                threads_have_a_limit_of_their_own,
                the_disk_limit_is_named_and_the_next_command_runs,
                the_cpu_limit_holds_and_is_what_programs_see,
                the_lifetime_ends_commands_and_the_sandbox,
                the_default_timeout_yields_to_a_commands_own,
                a_zero_or_absurd_limit_is_refused_by_name;
            confinement:
                host_files_are_out_of_reach_unless_named,
                only_the_workspace_home_and_temporary_directories_are_writable,
                a_server_on_the_hosts_loopback_is_out_of_reach,
                commands_have_no_privileges_and_inherit_nothing,
                sandboxes_do_not_see_each_other;
            software:
                python_multiprocessing_works,
                asyncio_is_woken_from_another_thread,
                unix_sockets_and_a_server_on_localhost_work,
                the_user_has_a_name_and_a_home,
                a_program_can_open_a_terminal,
                descriptors_have_paths,
                a_program_built_in_tmp_runs,
                a_jvm_runs,
                a_python_environment_can_be_made,
                cargo_test_runs,
                git_commits_without_complaint;
            files:
                files_are_written_read_listed_and_removed,
                a_failed_file_operation_names_its_cause,
                a_tree_is_the_same_after_a_round_trip,
                artifacts_are_collected_by_glob,
                copying_out_follows_no_link_and_drops_set_id_bits,
                a_write_is_whole_or_not_at_all,
                dots_and_slashes_mean_what_the_kernel_makes_of_them,
                a_file_call_is_denied_where_a_command_would_be;
            file_edits:
                directories_are_made_and_files_appended_to,
                a_rename_moves_even_a_directory_that_was_there_before,
                modes_and_real_paths_go_through_links,
                large_files_are_streamed_whole_or_not_at_all;
            workspace:
                no_run_leaves_a_trace_in_the_host_directory,
                a_read_only_workspace_cannot_be_written,
                a_read_write_workspace_is_written_directly,
                a_read_write_workspace_keeps_gits_hooks_and_configuration_safe,
                a_git_url_is_cloned_at_its_revision,
                git_works_in_a_worktree_and_a_submodule,
                a_planted_git_file_exposes_no_repository,
                a_workspace_path_may_be_odd_or_a_link,
                secrets_are_unreadable_in_every_mode,
                patterns_hide_more_or_less,
                secrets_are_never_deleted_or_overwritten,
                a_commit_keeps_a_tracked_secret_and_the_hosts_index_clean,
                a_token_in_gits_configuration_is_unreadable,
                the_root_a_home_and_a_missing_directory_are_refused;
            frozen:
                nothing_that_the_user_does_after_the_start_shows_inside,
                a_stash_and_its_pop_on_the_host_cost_the_user_no_edit,
                each_sandbox_has_the_directory_as_it_was_at_its_own_start,
                a_directory_past_the_copy_limit_is_refused_before_it_is_copied;
            sync:
                a_sync_merges_the_users_files_and_they_are_no_change_of_the_sandboxs,
                a_conflict_in_a_sync_names_its_files_and_changes_nothing,
                a_branch_that_both_sides_have_moved_arrives_ready_for_a_rebase,
                the_files_that_wait_for_a_rebase_are_named,
                going_back_keeps_what_was_synced_and_takes_back_what_was_applied,
                a_sandbox_is_kept_in_sync_past_a_conflict_until_it_ends,
                only_a_copy_on_write_workspace_is_synced;
            changes:
                apply_and_the_patch_both_reproduce_the_tree,
                looking_and_touching_change_nothing,
                a_directory_that_was_there_before_can_be_renamed,
                a_conflict_is_named_and_changes_nothing,
                the_users_other_edits_are_no_conflict_and_survive,
                a_live_sandbox_can_apply_again,
                apply_follows_no_link_and_drops_set_id_bits,
                gits_hooks_and_configuration_are_applied_only_on_request,
                all_of_an_empty_workspace_is_a_change,
                edits_of_one_file_are_merged_and_the_patch_holds_only_the_sandboxs,
                a_file_in_a_directory_that_the_user_has_replaced_is_a_conflict,
                an_ignored_file_never_conflicts,
                changes_without_the_ignored_files_lose_nothing,
                what_only_the_user_has_removed_is_no_change,
                links_holes_and_depth_cost_no_other_work,
                a_patch_applies_in_a_sha_256_repository_and_in_a_subdirectory;
            commits:
                commits_come_home_from_a_repository_a_worktree_and_a_submodule,
                the_users_own_use_of_git_costs_neither_side_a_commit,
                both_halves_of_a_move_go_to_the_side_branch,
                a_branch_that_is_not_checked_out_a_tag_and_the_stash_come_home,
                the_checked_out_branch_moves_only_with_all_of_its_files,
                a_rewritten_or_removed_history_destroys_no_commit_of_the_users,
                rules_and_hidden_files_cover_the_paths_that_commits_touch,
                an_unfinished_merge_or_rebase_is_respected_on_either_side,
                every_stash_the_notes_and_the_flags_of_the_index_come_home,
                several_sandboxes_each_get_a_branch_and_touch_no_checkout,
                the_hosts_git_runs_nothing_that_the_sandbox_wrote;
            work:
                work_is_saved_however_the_sandbox_ends,
                saved_work_has_no_secret_and_no_sandbox_sees_the_store,
                an_apply_of_saved_work_can_be_undone_with_its_commits,
                saved_work_is_resumed_and_still_merges_with_the_users_edits,
                a_later_sandbox_goes_on_with_the_work_byte_for_byte,
                a_stop_lets_processes_end_in_good_order_and_then_kills_them,
                an_ended_sandbox_can_be_read_and_the_trail_says_what_ended_it,
                shared_directories_keep_the_last_writes_and_their_times;
            snapshots:
                a_fork_has_the_workspace_and_shares_no_later_write,
                restoring_undoes_all_that_came_after,
                a_saved_snapshot_stands_alone_and_has_no_secret,
                a_fork_keeps_the_conflicts_and_hides_what_its_policy_hides,
                every_mode_but_read_write_can_be_forked;
            steps:
                each_command_that_changes_files_is_a_step,
                each_shell_of_a_long_command_is_a_step,
                writers_side_by_side_are_all_named,
                a_rewind_brings_all_back_and_leaves_ignored_files_and_processes,
                a_revert_takes_one_step_out_or_changes_nothing,
                a_fork_starts_from_any_step_with_the_newest_ignored_files,
                going_back_past_a_sync_takes_nothing_from_the_user,
                steps_outlive_their_sandbox;
            state:
                a_volume_outlives_its_sandbox_and_needs_a_grant,
                a_home_is_kept_and_a_shared_volume_has_two_writers,
                a_volume_has_a_size_limit_of_its_own,
                artifacts_are_kept_with_their_hashes,
                a_lifetime_can_be_extended_or_lifted_as_far_as_the_policy_lets,
                an_idle_sandbox_ends_and_a_busy_one_does_not,
                a_forwarded_port_carries_connections_until_it_is_dropped;
            governance:
                a_rule_asks_once_however_the_program_is_started,
                a_denied_program_says_why_on_its_stderr_and_in_the_result,
                waiting_for_approval_pauses_only_that_commands_timeout,
                a_request_is_withdrawn_when_its_process_is_killed,
                what_a_finished_command_left_behind_is_still_governed,
                live_rules_can_be_replaced_but_not_past_the_ceiling,
                a_file_rule_holds_through_links_and_inside_trees,
                the_trail_has_every_program_with_its_parent_and_every_change;
            reach:
                any_client_reaches_an_allowed_host_and_port_and_no_other,
                a_name_that_is_not_allowed_is_never_resolved_and_is_named_in_the_result,
                loopback_needs_a_pin_or_a_rule_on_the_address,
                another_server_name_or_host_is_refused,
                request_rules_hold_and_a_path_passes_byte_for_byte,
                a_bad_upstream_certificate_is_refused,
                a_request_waits_for_approval_with_its_timeout_paused,
                limits_on_connections_rate_and_bytes_sent_hold,
                live_network_rules_can_be_replaced,
                the_trail_has_the_traffic_and_suggests_rules_for_it;
            streams:
                events_uploads_and_trailers_are_streamed,
                an_upgrade_and_a_half_close_pass,
                a_large_download_arrives_whole_within_the_memory_limit,
                bad_input_is_refused_with_its_cause_and_harms_no_other_connection;
            credentials:
                a_secret_is_attached_in_each_way_and_comes_back_as_the_placeholder,
                a_secret_follows_no_redirect_and_no_placeholder_to_another_host,
                a_lease_is_issued_on_first_use_renewed_and_revoked_at_once,
                a_lease_ends_with_its_sandbox_however_that_ends,
                a_fork_has_leases_of_its_own_and_the_rules_in_force,
                issuing_can_need_approval,
                an_exposed_secret_is_redacted_from_output_and_the_trail;
        }
    };
}

macro_rules! dispatch {
    ($unused:expr; $($subject:ident: $($case:ident),+;)+) => {
        // Each future is made in a function of its own, since one stack frame could not hold them all.
        fn find(case: &str) -> fn(&Harness) -> std::pin::Pin<Box<dyn Future<Output = ()> + '_>> {
            match case {
                $($(stringify!($case) => |harness| Box::pin($subject::$case(harness)),)+)+
                _ => panic!("there is no case named {case}"),
            }
        }
    };
}
__conformance_cases!(dispatch, ());

#[doc(hidden)]
pub fn __run(backend: impl Backend + 'static, case: &'static str) {
    let harness = Harness::new(Arc::new(backend), case);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let bounded = async { tokio::time::timeout(harness::CASE_TIMEOUT, find(case)(&harness)).await };
    runtime.unwrap().block_on(bounded).expect("the case hangs");
}
