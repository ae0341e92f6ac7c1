//! The build id, which is the same in all the binaries of one build. It is in an ELF section of its own, so that
//! one binary can read another's without running it.

use std::fs::File;

use object::read::elf::ElfFile64;
use object::{Endianness, Object as _, ObjectSection as _, ReadCache};

/// The same name as in [`embed_build_id`](crate::embed_build_id), where the attribute needs a literal.
const SECTION: &str = ".agsh.build_id";

/// Puts the variable `AGSH_BUILD_ID` of the build into the binary that calls this.
#[macro_export]
macro_rules! embed_build_id {
    () => {
        #[used]
        // SAFETY: the section's name is agsh's own, so neither the linker nor the loader gives it a meaning.
        #[unsafe(link_section = ".agsh.build_id")]
        static BUILD_ID: [u8; 16] = *env!("AGSH_BUILD_ID").as_bytes().first_chunk().expect("an id has 16 digits");
    };
}

/// Returns `None` for a file that is not one of agsh's binaries.
pub fn read(binary: &File) -> Option<String> {
    let cache = ReadCache::new(binary);
    let elf = ElfFile64::<Endianness, _>::parse(&cache).ok()?;
    let id = elf.section_by_name(SECTION)?.data().ok()?;
    (id.len() == 16 && id.iter().all(u8::is_ascii_hexdigit)).then(|| id.escape_ascii().to_string())
}
