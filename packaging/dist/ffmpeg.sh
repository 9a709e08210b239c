#!/usr/bin/env bash
# ffmpeg.sh FOLDER ROOT: builds in FOLDER, with $CC, just the parts of FFmpeg that read M4A and WebM
# recordings, under the LGPL, and installs them in ROOT/opt/quern. A packaged FFmpeg would bring a
# hundred other libraries. The source is this system's, which apt checks against its signature.
set -euo pipefail
folder=$1 root=$2
rm -rf "$folder"
mkdir -p "$folder/lists/partial"
cd "$folder"

# The system's own repositories, whatever mirror serves them.
release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
apt-get indextargets --no-release-info --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
    'Identifier: Packages' | grep -E " $release(-updates|-security)? (main|universe)\$" | sort -u >sources.list
apt=(apt-get -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update || true # one broken source should not stop the build
"${apt[@]}" source ffmpeg >/dev/null
mv ffmpeg-*/ source

# The decoders are those that src/media/audio_track.c accepts. FFmpeg's Opus needs swresample.
cd source
./configure --quiet --prefix=/opt/quern --cc="$CC" --enable-shared --disable-static --disable-debug \
    --disable-autodetect --disable-all --disable-network --disable-asm --enable-small \
    --enable-avcodec --enable-avformat --enable-swresample --enable-demuxer=mov,matroska \
    --enable-decoder=aac,alac,opus,vorbis,flac,mp3float,pcm_s16le,pcm_f32le \
    --enable-parser=aac,opus,vorbis,flac,mpegaudio
make -s -j "$JOBS" install-libs install-headers DESTDIR="$root" >"$folder/make.log" 2>&1 ||
    { cat "$folder/make.log" >&2; exit 1; }
