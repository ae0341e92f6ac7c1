//! Brings up enforcement: checks the host, loads the programs, and tests that they deny.

use agsh_base::home::Home;
use agsh_ipc::refusal::Refusal;
use agsh_ipc::{host_checks, kernel};

use crate::btf::Btf;
use crate::cgroup::Cgroup;
use crate::kernel::{EventRing, Kernel};
use crate::load::{Loaded, Pins};
use crate::{attachment, hooks, instance, load, placement, self_test};

/// Attaches this build's programs and tests them. The programs of any other build are detached only after that, so
/// live runs stay confined throughout an upgrade.
pub fn start(home: &Home) -> Result<(Kernel, EventRing), Refusal> {
    Refusal::unless_passed(host_checks::checks_of_services())?;
    let bytes = kernel::read_btf()?;
    let btf = Btf::of_kernel(&bytes).map_err(|error| Refusal::of_mismatch(error.to_string()))?;
    let attachment = attachment::choose(&btf)?;
    let has_namespace_hook = btf.function(&hooks::function(attachment, hooks::USER_NAMESPACE_HOOK)).is_some();

    let parent = Cgroup::ensure(instance::parent_cgroup(home)?)?;
    let placement = placement::find(&btf, &instance::top_cgroup()?, &parent)?;
    load::remove_pins_of_ended_containers();
    let pins = Pins::of(home);
    let Loaded { object, links, layout } = pins.load(&btf, attachment, &parent, &placement)?;
    let (mut kernel, events) = Kernel::open(object, pins.clone(), parent, attachment, has_namespace_hook, &layout)?;

    // The newest program on a hook runs first, so the denials that the test sees come from this build's programs.
    if let Err(refusal) = test(&mut kernel) {
        links.abandon();
        return Err(refusal);
    }
    pins.keep_only(&links)?;
    Ok((kernel, events))
}

fn test(kernel: &mut Kernel) -> Result<(), Refusal> {
    let report = self_test::run(kernel)?;
    kernel.denies_user_namespaces = report.denies_user_namespaces;
    Refusal::unless_passed(report.checks)
}
