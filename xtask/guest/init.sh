#!/bin/busybox sh
# shellcheck shell=dash disable=SC2154 # /job/settings sets the variables
# The initramfs: assembles the guest's root in /new and hands over to supervise.sh.
# A failure here ends PID 1, so the kernel panics and xtask shows the console.
set -eu
/bin/busybox --install -s /bin
mkdir -p /dev /proc /job /host /memory /new
mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in /modules/*.ko; do insmod "$module"; done

share() { # TAG DIRECTORY OPTIONS
  mkdir -p "$2"
  mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"
}

bind() { # SOURCE TARGET, the second as the guest will name it
  mkdir -p "/new$2"
  mount -o bind "$1" "/new$2"
}

writable() { # SOURCE TARGET, with every change kept in memory
  mkdir -p "$2" "/memory$2/upper" "/memory$2/work"
  mount -t overlay -o "lowerdir=$1,upperdir=/memory$2/upper,workdir=/memory$2/work" root "$2"
}

share job /job rw
# shellcheck source=/dev/null
. /job/settings

# access=any spares an attach for each user.
share host /host ro,cache=loose,access=any,noxattr
mount -t tmpfs memory /memory
# A guest has the host's own files, unless it has another processor, and with it a third disk.
host=/new
if [ -b /dev/vdc ]; then
  host=/borrowed
  mkdir /foreign
  mount -t ext4 -o ro /dev/vdc /foreign
  writable /foreign /new
fi
writable /host $host
cd /new

mount -t tmpfs -o mode=755 run run
mkdir -p run/job run/lock scratch
mount --move /job run/job
share out out rw
mount -t ext4 /dev/vda scratch
chown -R 0:0 scratch
chmod 1777 scratch
chmod -R 755 scratch/bin

# The host's home may be closed to other users, so what they need from it gets a second, open place.
echo "$shared" | while read -r place source; do
  bind "$host$source" "$place"
  chmod a+rx "/new$place"
done
mkdir -p opt/guest/python
mount -t ext4 -o ro /dev/vdb opt/guest/python
if [ -d opt/guest/python/stdlib ]; then bind opt/guest/python/stdlib /usr/lib/python3.11; fi
bind "$host$modules" "/usr/lib/modules/$(uname -r)"
ln -sf /scratch/bin/agsh usr/local/bin/agsh
cp /bin/busybox usr/bin/busybox
# Each run's start reads these links, and 9p asks the host every time. LLVM has hundreds, which no guest needs, and a
# change copies the others into memory.
chroot . /usr/bin/find /usr/bin /usr/sbin /etc/alternatives /usr/lib/git-core -maxdepth 1 -type l \
  \( -lname '*llvm*' -delete -o -exec /usr/bin/chown -h 0:0 {} + \)

# Hide an agsh that is installed on the host, and a /root that QEMU may not read.
for directory in etc/agsh var/lib/agsh; do
  if [ -d $directory ]; then mount -t tmpfs -o mode=755 hidden $directory; fi
done
ls root >/dev/null 2>&1 || mount -t tmpfs -o mode=700 home root
rm -f root/.gitconfig
printf '[safe]\n\tdirectory = *\n' >root/.gitconfig

# Not useradd: it is slow here, and needs /etc/shadow, which only the host's root can share.
sed -i -E '/^(alice|bob|carol|dave|agsh-auditors|agsh-approvers):|^[^:]*:[^:]*:(200[1-4]|210[01]):/d' etc/passwd etc/group
id=2000
for user in alice bob carol dave; do
  id=$((id + 1))
  echo "$user:*:$id:$id::/home/$user:/bin/bash" >>etc/passwd
  echo "$user:*:$id:" >>etc/group
  mkdir -p scratch/home/$user
  chown $id:$id scratch/home/$user
  bind scratch/home/$user /home/$user
done
echo 'agsh-auditors:*:2100:carol' >>etc/group
echo 'agsh-approvers:*:2101:dave' >>etc/group

mount -t sysfs sys sys
mount -t securityfs security sys/kernel/security
mount -t cgroup2 -o nsdelegate cgroup sys/fs/cgroup
mount -t bpf -o mode=700 bpf sys/fs/bpf
mkdir /dev/pts /dev/shm
mount -t devpts -o gid=5,mode=620 pts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
# Opening it loads the driver. udev would have made it.
mknod -m 600 /dev/loop-control c 10 237
ip link set lo up
hostname localhost

cp /supervise.sh run/supervise.sh
mount --move /dev dev
mount -t proc proc proc
cd /
exec switch_root /new /usr/bin/busybox sh /run/supervise.sh
